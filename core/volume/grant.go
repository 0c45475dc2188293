package volume

import (
	"errors"
	"os"
	"slices"
	"sync"
	"time"

	"golang.org/x/sys/unix"

	"github.com/forkd/forkd/core/guest/wire"
)

// grant is one sandbox's access to a directory, as the host's record gives it.
type grant struct {
	*tree
	sandbox  string
	readOnly bool
	handles  map[uint64]*handle
	sighted  sightings
	// locks are changed under the directory's mu, and by this grant's session alone.
	locks []lock
}

type handle struct {
	*os.File
	file fileID
}

// fileID tells a file from any that had its inode before.
type fileID struct {
	Inode uint64 `json:"inode"`
	Born  int64  `json:"born"`
}

func idOf(file interface {
	GetInode() uint64
	GetBorn() int64
}) fileID {
	return fileID{file.GetInode(), file.GetBorn()}
}

func (m *Manager) newGrant(sandbox string, mount Mount) (*grant, error) {
	f, err := m.hold(mount)
	if err != nil {
		return nil, err
	}
	t, err := f.openTree()
	if err != nil {
		m.release(f)
		return nil, err
	}
	g := &grant{tree: t, sandbox: sandbox, readOnly: mount.ReadOnly, handles: map[uint64]*handle{}}
	f.mu.Lock()
	defer f.mu.Unlock()
	f.grants = append(f.grants, g)
	return g, nil
}

func (g *grant) close() {
	g.closeHandles()
	g.sighted.forget()
	g.root.Close()
	g.mu.Lock()
	defer g.mu.Unlock()
	g.grants = slices.DeleteFunc(g.grants, func(other *grant) bool { return other == g })
}

// findNode fails with ESTALE unless the path still leads to the file that the guest means.
func (g *grant) findNode(node *wire.VolumeNode) (*os.File, error) {
	found, err := g.find(string(node.GetPath()))
	if err == nil {
		if attr, err := statAt(found, ""); err == nil && (idOf(attr) == idOf(node) || len(node.GetPath()) == 0) {
			return found, nil
		}
		found.Close()
	} else if errno, ok := errors.AsType[unix.Errno](err); ok && errno != unix.ENOENT && errno != unix.ENOTDIR && errno != unix.ELOOP {
		return nil, errno
	}
	if found = g.sighted.find(idOf(node)); found == nil {
		return nil, unix.ESTALE
	}
	return found, nil
}

// keep takes over an open file.
func (g *grant) keep(id uint64, file *os.File) (*wire.VolumeAttr, error) {
	g.closeHandle(id)
	g.mu.Lock()
	defer g.mu.Unlock()
	attr, err := statAt(file, "")
	if err != nil {
		return nil, errors.Join(err, file.Close())
	}
	g.hold(attr)
	g.handles[id] = &handle{file, idOf(attr)}
	return attr, nil
}

func (g *grant) closeHandle(id uint64) {
	if h := g.handles[id]; h != nil {
		delete(g.handles, id)
		g.release(h.File, h.file.Inode)
	}
}

func (g *grant) closeHandles() {
	g.dropLocks(func(lock) bool { return true })
	for id := range g.handles {
		g.closeHandle(id)
	}
}

const maxSightings, sightingTime = 8, 2 * time.Second

// sightings are the files that were just looked up. A guest opens a file in two calls,
// and must not fail if another sandbox renames a new one into its place between them.
type sightings struct {
	mu    sync.Mutex
	files []*sighting
}

type sighting struct {
	handle
	timer *time.Timer
}

// add takes over the file.
func (s *sightings) add(file *os.File, id fileID) {
	s.mu.Lock()
	defer s.mu.Unlock()
	// Each has its own time, since a deleted file takes space that is not counted.
	added := &sighting{handle: handle{file, id}}
	added.timer = time.AfterFunc(sightingTime, func() {
		s.mu.Lock()
		defer s.mu.Unlock()
		s.drop(added)
	})
	if s.files = append(s.files, added); len(s.files) > maxSightings {
		s.drop(s.files[0])
	}
}

func (s *sightings) drop(old *sighting) {
	old.timer.Stop()
	old.Close()
	s.files = slices.DeleteFunc(s.files, func(other *sighting) bool { return other == old })
}

func (s *sightings) find(id fileID) *os.File {
	s.mu.Lock()
	defer s.mu.Unlock()
	for _, h := range s.files {
		if h.file != id {
			continue
		}
		if fd, err := unix.FcntlInt(h.Fd(), unix.F_DUPFD_CLOEXEC, 0); err == nil {
			return os.NewFile(uintptr(fd), h.Name())
		}
	}
	return nil
}

func (s *sightings) forget() {
	s.mu.Lock()
	defer s.mu.Unlock()
	for len(s.files) > 0 {
		s.drop(s.files[0])
	}
}
