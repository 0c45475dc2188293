package local

import (
	"context"
	"fmt"

	"github.com/forkd/forkd/core/base/fsutil"
	"github.com/forkd/forkd/core/config"
	"github.com/forkd/forkd/core/config/datadir"
	"github.com/forkd/forkd/core/engine"
	"github.com/forkd/forkd/core/errdefs"
)

// Verify reads the whole data directory, which no daemon may be using.
func Verify(ctx context.Context, cfg config.Config, repair bool) ([]Finding, error) {
	if !fsutil.Exists(cfg.DataDir) {
		return nil, errdefs.NotFound.Errorf("there is no data directory at %s", cfg.DataDir)
	}
	registry, err := newRegistry(cfg)
	if err != nil {
		return nil, err
	}
	claim, err := datadir.Acquire(cfg.DataDir)
	if err != nil {
		return nil, err
	}
	defer claim.Release()
	found, err := engine.Verify(ctx, registry, repair)
	if err != nil {
		return nil, err
	}
	r := report{{"read", OK, fmt.Sprintf("snapshots: %d, layers: %d, kernels and images: %d, sandboxes: %d, volumes: %d",
		found.Snapshots, found.Layers, found.Blobs, found.Sandboxes, found.Volumes)}}
	for _, damage := range found.Damage {
		verdict := Fail
		if damage.Repaired {
			verdict = Warn
		}
		r.add(damage.Subject, "", fmt.Errorf("%w; %s", damage.Problem, damage.Remedy), verdict)
	}
	return r, nil
}
