package inside

import (
	"encoding/hex"
	"fmt"
	"slices"

	"google.golang.org/protobuf/proto"

	"github.com/forkd/forkd/core/guest/wire"
)

func (d *Desk) enqueue(item *wire.OutboxItem) (key string, err error) {
	item.Key = hex.EncodeToString(randomBytes(wire.KeyLength / 2))
	if err := item.Check(); err != nil {
		return "", err
	}
	d.mu.Lock()
	defer d.mu.Unlock()
	if len(d.queue) >= wire.MaxQueued {
		return "", fmt.Errorf("the outbox has its limit of %d items", wire.MaxQueued)
	}
	d.queue = append(d.queue, item)
	return item.GetKey(), nil
}

// Outbox answers the host's request of that name.
func (d *Desk) Outbox(request *wire.Outbox) *wire.Queued {
	d.mu.Lock()
	defer d.mu.Unlock()
	d.queue = slices.DeleteFunc(d.queue, func(item *wire.OutboxItem) bool { return slices.Contains(request.GetTaken(), item.GetKey()) })
	queued, left := &wire.Queued{}, wire.MaxData
	for _, item := range d.queue[min(int(request.GetSkip()), len(d.queue)):] {
		if left -= proto.Size(item); left < 0 {
			queued.More = true
			break
		}
		queued.Items = append(queued.Items, item)
	}
	return queued
}
