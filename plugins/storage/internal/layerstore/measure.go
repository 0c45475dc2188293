package layerstore

import (
	"context"
	"path/filepath"

	"github.com/forkd/forkd/core/base/fsutil"
	"github.com/forkd/forkd/core/plugin"
	"github.com/forkd/forkd/core/plugin/storage"
)

// MeasureDisks relies on each backend's keeping all of a disk in the directory disks/ID.
func (s *Store) MeasureDisks(_ context.Context, request *storage.MeasureRequest) (*storage.Sizes, error) {
	if err := plugin.CheckID(request.GetIds()...); err != nil {
		return nil, err
	}
	sizes := &storage.Sizes{Bytes: map[string]int64{}}
	for _, id := range request.GetIds() {
		sizes.Bytes[id] = fsutil.Allocated(filepath.Join(filepath.Dir(s.dir), "disks", id))
	}
	return sizes, nil
}
