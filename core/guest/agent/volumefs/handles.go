package volumefs

import (
	"slices"
	"sync/atomic"
	"time"

	"github.com/hanwen/go-fuse/v2/fuse"
	"golang.org/x/sys/unix"

	"github.com/forkd/forkd/core/guest/wire"
)

// A wait for a lock asks again and again, so that nothing waits on the host.
const firstLockDelay, maxLockDelay = 4 * time.Millisecond, 100 * time.Millisecond

// handle is an open file.
type handle struct {
	id     uint64
	node   *node
	access uint32
	// exclusive says that its last change of locks took an exclusive one. If that stayed
	// with the source of a fork, lostLock refuses writes until the next change.
	exclusive, lostLock atomic.Bool
}

func (fs *fileSystem) handle(id uint64) *handle {
	fs.mu.Lock()
	defer fs.mu.Unlock()
	return fs.handles[id]
}

func (fs *fileSystem) askHandle(h *handle, call *wire.VolumeCall) (*wire.VolumeAnswer, fuse.Status) {
	call.Handle, call.Access = h.id, h.access
	return fs.ask(h.node.id, call)
}

func (fs *fileSystem) opening(op wire.VolumeOp, flags uint32) *wire.VolumeCall {
	return &wire.VolumeCall{Op: op, Handle: fs.host.lastID.Add(1), Access: flags & unix.O_ACCMODE, Flags: flags}
}

func (fs *fileSystem) Open(_ <-chan struct{}, in *fuse.OpenIn, out *fuse.OpenOut) fuse.Status {
	call := fs.opening(wire.VolumeOp_VOLUME_OP_OPEN, in.Flags)
	answer, status := fs.ask(in.NodeId, call)
	if status.Ok() {
		fs.opened(in.NodeId, call, answer.GetAttr(), out)
	}
	return status
}

func (fs *fileSystem) Create(_ <-chan struct{}, in *fuse.CreateIn, name string, out *fuse.CreateOut) fuse.Status {
	call := fs.opening(wire.VolumeOp_VOLUME_OP_CREATE, in.Flags)
	call.Mode = &in.Mode
	status := fs.askEntry(&in.InHeader, name, call, &out.EntryOut)
	if status.Ok() {
		fs.opened(out.NodeId, call, nil, &out.OpenOut)
	}
	return status
}

func (fs *fileSystem) opened(id uint64, call *wire.VolumeCall, attr *wire.VolumeAttr, out *fuse.OpenOut) {
	fs.mu.Lock()
	defer fs.mu.Unlock()
	n := fs.nodes[id]
	h := &handle{id: call.GetHandle(), node: n, access: call.GetAccess()}
	fs.handles[h.id], n.handles, out.Fh = h, append(n.handles, h), h.id
	switch {
	case h.access == unix.O_WRONLY || call.GetFlags()&unix.O_APPEND != 0:
		// Through the page cache, a write would be cut in two at the end of a page.
		out.OpenFlags, n.cached = fuse.FOPEN_DIRECT_IO, 0
	case !attr.GetSettled():
		n.cached = 0
	case n.cached == attr.GetChanged():
		out.OpenFlags = fuse.FOPEN_KEEP_CACHE
	default:
		n.cached = attr.GetChanged()
	}
}

func (fs *fileSystem) Read(_ <-chan struct{}, in *fuse.ReadIn, _ []byte) (fuse.ReadResult, fuse.Status) {
	answer, status := fs.askHandle(fs.handle(in.Fh), &wire.VolumeCall{Op: wire.VolumeOp_VOLUME_OP_READ, Offset: int64(in.Offset), Size: new(int64(in.Size))})
	return fuse.ReadResultData(answer.GetData()), status
}

func (fs *fileSystem) Write(_ <-chan struct{}, in *fuse.WriteIn, data []byte) (uint32, fuse.Status) {
	h, call := fs.handle(in.Fh), &wire.VolumeCall{Op: wire.VolumeOp_VOLUME_OP_WRITE, Offset: int64(in.Offset), Data: data}
	if h.lostLock.Load() {
		return 0, fuse.EIO
	}
	if in.Flags&unix.O_APPEND != 0 && in.WriteFlags&fuse.WRITE_CACHE == 0 {
		call.Op = wire.VolumeOp_VOLUME_OP_APPEND
	}
	_, status := fs.askHandle(h, call)
	return uint32(len(data)), status
}

func (fs *fileSystem) Fsync(_ <-chan struct{}, in *fuse.FsyncIn) fuse.Status {
	_, status := fs.askHandle(fs.handle(in.Fh), &wire.VolumeCall{Op: wire.VolumeOp_VOLUME_OP_SYNC})
	return status
}

// Flush has no data to send, since every write has reached the host. It ends the closing process's locks.
func (fs *fileSystem) Flush(_ <-chan struct{}, in *fuse.FlushIn) fuse.Status {
	h := fs.handle(in.Fh)
	fs.mu.Lock()
	at := slices.Index(h.node.lockers, in.LockOwner)
	if at >= 0 {
		h.node.lockers = slices.Delete(h.node.lockers, at, at+1)
	}
	fs.mu.Unlock()
	if at < 0 {
		return fuse.OK
	}
	return fs.lock(h, &wire.VolumeLock{Type: unix.F_UNLCK, End: 1<<63 - 1, Owner: in.LockOwner})
}

// Release also ends, on the host, the locks that were taken through the handle.
func (fs *fileSystem) Release(_ <-chan struct{}, in *fuse.ReleaseIn) {
	fs.mu.Lock()
	h := fs.handles[in.Fh]
	delete(fs.handles, h.id)
	if h.node.handles = slices.DeleteFunc(h.node.handles, func(other *handle) bool { return other == h }); len(h.node.handles) == 0 {
		h.node.lockers = nil
	}
	fs.mu.Unlock()
	fs.host.call(&wire.VolumeCall{Op: wire.VolumeOp_VOLUME_OP_CLOSE, Mount: fs.key, Handle: h.id})
}

func lockOf(in *fuse.LkIn) *wire.VolumeLock {
	return &wire.VolumeLock{Type: in.Lk.Typ, Start: in.Lk.Start, End: in.Lk.End, Owner: in.Owner, Flock: in.LkFlags&fuse.FUSE_LK_FLOCK != 0}
}

func (fs *fileSystem) GetLk(_ <-chan struct{}, in *fuse.LkIn, out *fuse.LkOut) fuse.Status {
	answer, status := fs.askHandle(fs.handle(in.Fh), &wire.VolumeCall{Op: wire.VolumeOp_VOLUME_OP_TEST_LOCK, Lock: lockOf(in)})
	out.Lk = fuse.FileLock{Typ: unix.F_UNLCK}
	if found := answer.GetLock(); found != nil {
		out.Lk = fuse.FileLock{Typ: found.GetType(), Start: found.GetStart(), End: found.GetEnd()}
	}
	return status
}

func (fs *fileSystem) SetLk(_ <-chan struct{}, in *fuse.LkIn) fuse.Status {
	return fs.lock(fs.handle(in.Fh), lockOf(in))
}

func (fs *fileSystem) SetLkw(cancel <-chan struct{}, in *fuse.LkIn) fuse.Status {
	for delay := firstLockDelay; ; delay = min(2*delay, maxLockDelay) {
		if status := fs.SetLk(cancel, in); status != fuse.EAGAIN {
			return status
		}
		select {
		case <-cancel:
			return fuse.EINTR
		case <-time.After(delay):
		}
	}
}

// lock makes a lock a point of consistency, as opening and closing are.
func (fs *fileSystem) lock(h *handle, lock *wire.VolumeLock) fuse.Status {
	taking := lock.GetType() != unix.F_UNLCK
	if !taking && h.exclusive.Load() {
		fs.dropCache(h.node)
	}
	if _, status := fs.askHandle(h, &wire.VolumeCall{Op: wire.VolumeOp_VOLUME_OP_LOCK, Lock: lock}); !status.Ok() {
		return status
	}
	h.exclusive.Store(lock.GetType() == unix.F_WRLCK)
	h.lostLock.Store(false)
	if taking {
		fs.mu.Lock()
		if !lock.GetFlock() && !slices.Contains(h.node.lockers, lock.GetOwner()) {
			h.node.lockers = append(h.node.lockers, lock.GetOwner())
		}
		fs.mu.Unlock()
		fs.dropCache(h.node)
	}
	return fuse.OK
}

// dropCache makes the kernel write out a file's changed pages, and then forget its pages and attributes.
func (fs *fileSystem) dropCache(n *node) { fs.server.InodeNotify(n.id, 0, 0) }

func (fs *fileSystem) loseLocks() {
	fs.mu.Lock()
	defer fs.mu.Unlock()
	for _, h := range fs.handles {
		if h.exclusive.Swap(false) {
			h.lostLock.Store(true)
		}
	}
}

// flushMappings leaves no changed page that each child would write again.
func (fs *fileSystem) flushMappings() {
	var mappable []*node
	fs.mu.Lock()
	for _, h := range fs.handles {
		if h.access == unix.O_RDWR {
			mappable = append(mappable, h.node)
		}
	}
	fs.mu.Unlock()
	for _, n := range mappable {
		fs.dropCache(n)
	}
}
