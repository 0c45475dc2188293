package snapshot

import (
	"context"
	"os"
	"path/filepath"

	"github.com/forkd/forkd/core/plugin/storage"
)

// Detail adds a snapshot's sizes to its summary.
type Detail struct {
	Summary
	// MemoryBytes is how much of the guest's memory is stored. The rest is zero.
	MemoryBytes int64
	StateBytes  int64
}

// Detail describes one snapshot.
func (c *Catalog) Detail(ctx context.Context, tag string) (Detail, error) {
	manifest, err := c.Hold(tag)
	if err != nil {
		return Detail{}, err
	}
	defer c.Release(ctx, manifest.ID)
	detail := Detail{Summary: c.summarize(manifest)}
	state, err := os.Stat(filepath.Join(detail.Dir, stateFile))
	if err != nil {
		return Detail{}, err
	}
	detail.StateBytes = state.Size()
	view, err := c.backends.Storage.Client.ViewMemory(ctx, &storage.ViewMemoryRequest{Chain: manifest.Layers})
	for _, piece := range view.GetPieces() {
		detail.MemoryBytes += piece.GetLength()
	}
	return detail, err
}
