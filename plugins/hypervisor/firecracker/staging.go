package firecracker

import (
	"errors"
	"io"
	"os"
	"path/filepath"
	"sync"

	"golang.org/x/sys/unix"

	"github.com/forkd/forkd/core/base/fsutil"
	"github.com/forkd/forkd/core/base/host"
	"github.com/forkd/forkd/core/layer"
	"github.com/forkd/forkd/plugins/hypervisor/internal/vmm"
)

const (
	stagingDir = "/dev/shm"
	// maxStaged bounds the memory that one capture takes from the host for a moment.
	maxStaged = 256 << 20
	// stagedBeyond allows for the devices' state, and for pages that are marked without being written.
	stagedBeyond = 16 << 20
)

// staging is a capture's two files in memory, with no names on the host. Firecracker syncs
// what it writes while the guest is stopped, which on a disk is most of the pause.
type staging struct {
	paths         map[string]string
	state, memory *os.File
	// capacity is the most private memory that the VMM may have, of which its changed pages are part.
	capacity int64
}

var canStage = sync.OnceValue(func() bool {
	var system unix.Statfs_t
	return unix.Statfs(stagingDir, &system) == nil && system.Type == unix.TMPFS_MAGIC && layer.HasExactHoles(stagingDir)
})

// stageInMemory returns nil if the capture has to go to the disk. Only a jail's mounts keep a file that has no name.
func stageInMemory(v *vmm.VMM) *staging {
	if !v.Jailed() || !canStage() {
		return nil
	}
	free, _ := fsutil.FreeSpace(stagingDir)
	available, _ := host.HeadroomOf(v.Pid()) // the files count against its memory limit
	s := &staging{capacity: min(maxStaged, free/4, available/4) - stagedBeyond}
	if !s.fits(v) {
		return nil
	}
	dir, err := os.MkdirTemp(stagingDir, "forkd-capture-")
	if err != nil {
		return nil
	}
	defer os.RemoveAll(dir)
	state, memory := filepath.Join(dir, vmm.StateFile), filepath.Join(dir, vmm.MemoryFile)
	var errs [3]error
	s.paths, errs[0] = v.Lend(map[string]string{vmm.StateFile: state, vmm.MemoryFile: memory})
	s.state, errs[1] = os.Open(state)
	s.memory, errs[2] = os.Open(memory)
	if errors.Join(errs[:]...) != nil {
		s.close()
		return nil
	}
	return s
}

// fits also counts the pages that the balloon has taken back, which a diff has as zeros.
func (s *staging) fits(v *vmm.VMM) bool { return host.EverWrittenMemory(v.Pid()) <= s.capacity }

func (s *staging) close() {
	if s != nil {
		s.state.Close()
		s.memory.Close()
	}
}

// writeLater leaves the files to be copied to the disk once the guest runs again.
func (s *staging) writeLater(v *vmm.VMM, statePath string) ([]layer.Extent, error) {
	extents, err := layer.DataExtents(s.memory)
	if err != nil {
		s.close()
		return nil, err
	}
	v.Unwritten = func(path string) error {
		defer s.close()
		err := layer.Create(statePath, 0, func(state *os.File) error {
			_, err := io.Copy(state, s.state)
			return err
		})
		return errors.Join(err, layer.Create(path, v.MemoryBytes, func(target *os.File) error { return s.copyMemory(target, extents) }))
	}
	return extents, nil
}

// copyMemory uses one buffer for all. The kernel cannot copy out of tmpfs, so layer.Copy would try that and allocate for each extent.
func (s *staging) copyMemory(target *os.File, extents []layer.Extent) error {
	buffer := make([]byte, 128<<10)
	for _, extent := range extents {
		if _, err := io.CopyBuffer(io.NewOffsetWriter(target, extent.Offset), io.NewSectionReader(s.memory, extent.Offset, extent.Length), buffer); err != nil {
			return err
		}
	}
	return nil
}
