package snapshot

import (
	"context"
	"errors"
	"sync"

	"github.com/forkd/forkd/core/errdefs"
	"github.com/forkd/forkd/core/instance"
)

const (
	minMemoryMiB, maxMemoryMiB = 192, 1 << 22
	minDiskMiB, maxDiskMiB     = 64, 1 << 20
	maxVCPUs                   = 32
)

// Builder boots parents and saves them.
type Builder struct {
	Catalog *Catalog
	Runner  *instance.Runner
	// Agent is the path of forkd-agent.
	Agent string

	// busySteps has, for the key of each step in hand, a channel that is closed at its end.
	busySteps sync.Map
}

func (b *Builder) lockStep(ctx context.Context, key string) (unlock func(), err error) {
	for done := make(chan struct{}); ; {
		other, busy := b.busySteps.LoadOrStore(key, done)
		if !busy {
			return func() { b.busySteps.Delete(key); close(done) }, nil
		}
		select {
		case <-other.(chan struct{}):
		case <-ctx.Done():
			return nil, context.Cause(ctx)
		}
	}
}

// CheckShape refuses sizes that are out of range.
func CheckShape(machine instance.Machine, mostMemoryMiB int64) error {
	return errors.Join(
		within("vcpus", int64(machine.VCPUs), 1, maxVCPUs),
		within("memory_mib", machine.MemoryMiB, minMemoryMiB, mostMemoryMiB),
		within("disk_mib", machine.DiskMiB, minDiskMiB, maxDiskMiB))
}

func within(name string, value, least, most int64) error {
	if value < least || value > most {
		return errdefs.Invalid.Errorf("%s is %d, and must be from %d to %d", name, value, least, most)
	}
	return nil
}
