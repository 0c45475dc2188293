package snapshot

import (
	"errors"

	"github.com/forkd/forkd/core/base/keyed"
	"github.com/forkd/forkd/core/errdefs"
	"github.com/forkd/forkd/core/vm"
)

const (
	minMemoryMiB, maxMemoryMiB = 192, 1 << 22
	minDiskMiB, maxDiskMiB     = 64, 1 << 20
	maxVCPUs                   = 32
)

// Builder boots parents and saves them.
type Builder struct {
	Catalog  *Catalog
	Launcher *vm.Launcher
	// Agent is the path of forkd-agent.
	Agent string

	busySteps keyed.Locks
}

// CheckShape refuses sizes that are out of range.
func CheckShape(machine vm.Machine, mostMemoryMiB int64) error {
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
