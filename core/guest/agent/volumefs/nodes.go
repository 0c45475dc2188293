package volumefs

import (
	"slices"
	"strings"
	"sync"
	"time"

	"github.com/hanwen/go-fuse/v2/fuse"
	"golang.org/x/sys/unix"

	"github.com/forkd/forkd/core/guest/wire"
)

// The kernel may keep a directory's name and a file's attributes for cacheTime, and
// never a file's name or a directory's attributes. So every use of a path ends in a
// call, which finds out if a directory on the way is stale. The kernel then looks again.
const cacheTime = time.Second

const blockSize = 128 << 10

type identity struct {
	inode uint64
	born  int64
	kind  uint32
}

func identify(attr *wire.VolumeAttr) identity {
	return identity{attr.GetInode(), attr.GetBorn(), attr.GetMode() & unix.S_IFMT}
}

// node is a file that the kernel knows.
type node struct {
	id uint64
	identity
	// parent and name are where it was last seen.
	parent  *node
	name    string
	lookups uint64
	mode    uint32
	// cached is the time of change that the kernel's pages are from, or 0.
	cached  int64
	handles []*handle
	// lockers are the owners that may have a lock from fcntl.
	lockers []uint64
}

// fileSystem is one mount.
type fileSystem struct {
	fuse.RawFileSystem
	host     *host
	server   *fuse.Server
	key      uint64
	path     string
	readOnly bool

	// mu guards these and all that they lead to. It is not held through a call.
	mu         sync.Mutex
	lastNode   uint64
	nodes      map[uint64]*node
	identities map[identity]*node
	handles    map[uint64]*handle
	// listEnds has, for an open directory, the offset at which it was found to end.
	listEnds map[uint64]uint64
}

func newFileSystem(h *host, mount *wire.Mount) *fileSystem {
	return &fileSystem{
		RawFileSystem: fuse.NewDefaultRawFileSystem(), host: h, key: mount.GetKey(), path: mount.GetPath(),
		lastNode: fuse.FUSE_ROOT_ID, nodes: map[uint64]*node{fuse.FUSE_ROOT_ID: {id: fuse.FUSE_ROOT_ID, mode: unix.S_IFDIR}},
		identities: map[identity]*node{}, handles: map[uint64]*handle{}, listEnds: map[uint64]uint64{},
	}
}

func (fs *fileSystem) describe(id uint64) *wire.VolumeNode {
	fs.mu.Lock()
	defer fs.mu.Unlock()
	n := fs.nodes[id]
	var names []string
	// The bound is for a loop, which renames in other sandboxes can leave here.
	for at, size := n, 0; at.parent != nil && size <= unix.PathMax; at, size = at.parent, size+len(at.name)+1 {
		names = append(names, at.name)
	}
	slices.Reverse(names)
	return &wire.VolumeNode{Inode: n.inode, Born: n.born, Path: []byte(strings.Join(names, "/"))}
}

// ask makes a call about a node.
func (fs *fileSystem) ask(id uint64, call *wire.VolumeCall) (*wire.VolumeAnswer, fuse.Status) {
	call.Mount, call.Node = fs.key, fs.describe(id)
	answer := fs.host.call(call)
	return answer, fuse.Status(answer.GetErrno())
}

// askEntry makes a call whose answer is the file that has a name in a directory.
func (fs *fileSystem) askEntry(header *fuse.InHeader, name string, call *wire.VolumeCall, out *fuse.EntryOut) fuse.Status {
	call.Name = []byte(name)
	answer, status := fs.ask(header.NodeId, call)
	if status.Ok() {
		fs.enter(header, name, answer.GetAttr(), out)
	}
	return status
}

// enter counts a lookup.
func (fs *fileSystem) enter(header *fuse.InHeader, name string, attr *wire.VolumeAttr, out *fuse.EntryOut) {
	fs.mu.Lock()
	defer fs.mu.Unlock()
	n := fs.identities[identify(attr)]
	if n == nil {
		fs.lastNode++
		n = &node{id: fs.lastNode, identity: identify(attr)}
		fs.nodes[n.id], fs.identities[n.identity] = n, n
	}
	n.parent, n.name, n.mode = fs.nodes[header.NodeId], name, attr.GetMode()
	n.lookups++
	out.NodeId = n.id
	out.SetAttrTimeout(fill(&out.Attr, attr, header))
	if n.kind == unix.S_IFDIR {
		out.SetEntryTimeout(cacheTime)
	}
}

func (fs *fileSystem) Forget(id, lookups uint64) {
	fs.mu.Lock()
	defer fs.mu.Unlock()
	if n := fs.nodes[id]; n != nil && id != fuse.FUSE_ROOT_ID {
		if n.lookups -= lookups; n.lookups == 0 {
			delete(fs.nodes, id)
			delete(fs.identities, n.identity)
		}
	}
}

// fill returns how long the attributes may be kept. A file belongs to whoever asks, since sandboxes do not share their users.
func fill(out *fuse.Attr, attr *wire.VolumeAttr, header *fuse.InHeader) time.Duration {
	*out = fuse.Attr{
		Ino: attr.GetInode(), Size: attr.GetSize(), Blocks: attr.GetBlocks(), Mode: attr.GetMode(), Nlink: attr.GetLinks(),
		Owner: header.Owner, Blksize: blockSize,
	}
	out.SetTimes(new(time.Unix(0, attr.GetAccessed())), new(time.Unix(0, attr.GetModified())), new(time.Unix(0, attr.GetChanged())))
	if out.IsDir() {
		return 0
	}
	return cacheTime
}

// askAttr goes by a handle if the node has one, since it may have lost its name.
func (fs *fileSystem) askAttr(header *fuse.InHeader, call *wire.VolumeCall, out *fuse.AttrOut) fuse.Status {
	fs.mu.Lock()
	n := fs.nodes[header.NodeId]
	if len(n.handles) > 0 {
		call.Handle, call.Access = n.handles[0].id, n.handles[0].access
	}
	fs.mu.Unlock()
	answer, status := fs.ask(n.id, call)
	if status.Ok() {
		out.SetTimeout(fill(&out.Attr, answer.GetAttr(), header))
	}
	return status
}

func (fs *fileSystem) GetAttr(_ <-chan struct{}, in *fuse.GetAttrIn, out *fuse.AttrOut) fuse.Status {
	return fs.askAttr(&in.InHeader, &wire.VolumeCall{Op: wire.VolumeOp_VOLUME_OP_STAT}, out)
}

// SetAttr accepts and ignores a change of owner.
func (fs *fileSystem) SetAttr(_ <-chan struct{}, in *fuse.SetAttrIn, out *fuse.AttrOut) fuse.Status {
	call := &wire.VolumeCall{Op: wire.VolumeOp_VOLUME_OP_CHANGE}
	if mode, ok := in.GetMode(); ok {
		call.Mode = &mode
	}
	if size, ok := in.GetSize(); ok {
		if id, ok := in.GetFh(); ok && fs.handle(id).lostLock.Load() {
			return fuse.EIO
		}
		call.Size = new(int64(size))
	}
	if at, ok := in.GetATime(); ok {
		call.Accessed = new(at.UnixNano())
	}
	if at, ok := in.GetMTime(); ok {
		call.Modified = new(at.UnixNano())
	}
	return fs.askAttr(&in.InHeader, call, out)
}

// Access follows a lookup, so the mode is fresh.
func (fs *fileSystem) Access(_ <-chan struct{}, in *fuse.AccessIn) fuse.Status {
	fs.mu.Lock()
	defer fs.mu.Unlock()
	if mode := fs.nodes[in.NodeId].mode; in.Mask&unix.X_OK != 0 && mode&unix.S_IFMT != unix.S_IFDIR && mode&0o111 == 0 {
		return fuse.EACCES
	}
	return fuse.OK
}

func (fs *fileSystem) StatFs(_ <-chan struct{}, _ *fuse.InHeader, out *fuse.StatfsOut) fuse.Status {
	const unit = 4096
	answer, status := fs.ask(fuse.FUSE_ROOT_ID, &wire.VolumeCall{Op: wire.VolumeOp_VOLUME_OP_SPACE})
	total, free := answer.GetTotalBytes()/unit, answer.GetFreeBytes()/unit
	*out = fuse.StatfsOut{Bsize: unit, Frsize: unit, NameLen: unix.NAME_MAX, Blocks: total, Bfree: free, Bavail: free, Files: total, Ffree: free}
	return status
}
