package vm

import (
	"context"

	"github.com/forkd/forkd/core/plugin/storage"
)

// MeasureDisks returns the bytes that the instances' own disks take, or nothing if the backend cannot say at the moment.
func (l *Launcher) MeasureDisks(ctx context.Context, ids ...string) map[string]int64 {
	sizes, _ := l.backends.Storage.Client.MeasureDisks(ctx, &storage.MeasureRequest{Ids: ids})
	return sizes.GetBytes()
}
