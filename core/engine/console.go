package engine

import (
	"context"
	"errors"
	"io/fs"
	"path/filepath"

	"github.com/forkd/forkd/core/base/fsutil"
	"github.com/forkd/forkd/core/plugin/hypervisor"
	"github.com/forkd/forkd/core/sandbox"
)

// Console reads the log of a sandbox's VM, as fsutil.ReadTail does. One that has no VM has none, but its reason may quote it.
func (e *Engine) Console(ctx context.Context, id string, offset, limit int64) (text []byte, end int64, err error) {
	s, err := e.Local.Find(ctx, id)
	if err != nil || s.Record().State != sandbox.Running {
		return nil, 0, err
	}
	text, end, err = fsutil.ReadTail(filepath.Join(e.Config.DataDir, instancesDir, s.Record().Instance, hypervisor.LogName), offset, limit)
	if errors.Is(err, fs.ErrNotExist) {
		err = nil
	}
	return text, end, err
}
