package vmm

import (
	"os"
	"sync"

	"github.com/forkd/forkd/core/errdefs"
)

// program notices when the VMM's file is replaced under a running daemon, as by a package upgrade.
type program struct {
	path, stateFormat string

	mu   sync.Mutex
	seen os.FileInfo
}

// checkSame refuses a replacement that has another state format, since its captures would pass for the old one's.
func (p *program) checkSame(stateFormat func() (string, error)) error {
	p.mu.Lock()
	defer p.mu.Unlock()
	now, err := os.Stat(p.path)
	if err != nil || (os.SameFile(now, p.seen) && now.ModTime().Equal(p.seen.ModTime())) {
		return err
	}
	format, err := stateFormat()
	if err != nil {
		return err
	} else if format != p.stateFormat {
		return errdefs.Conflict.Errorf("%s has changed from %s to %s since the daemon started: restart the daemon (`forkd stop` ends a local one), which sandboxes outlive",
			p.path, p.stateFormat, format)
	}
	p.seen = now
	return nil
}
