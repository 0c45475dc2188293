package fusefs

import (
	"os"
	"sync"
	"time"

	"github.com/hanwen/go-fuse/v2/fuse"
	"golang.org/x/sys/unix"
)

// attributeLife can be long, since attributes never change and Forget removes names.
const attributeLife = 24 * time.Hour

// node is a file as the kernel knows it. Its id is never used again.
type node struct {
	id       uint64
	file     File
	opens    int
	unlinked bool
}

// fileSystem answers the kernel. This file has its names and attributes.
type fileSystem struct {
	fuse.RawFileSystem
	find   func(name string) File
	owner  fuse.Owner
	server *fuse.Server

	mu     sync.RWMutex
	byName map[string]*node
	byID   map[uint64]*node
	lastID uint64
}

func newFileSystem(find func(name string) File) *fileSystem {
	return &fileSystem{
		RawFileSystem: fuse.NewDefaultRawFileSystem(),
		find:          find,
		owner:         fuse.Owner{Uid: uint32(os.Geteuid()), Gid: uint32(os.Getegid())},
		byName:        map[string]*node{},
		byID:          map[uint64]*node{},
		lastID:        fuse.FUSE_ROOT_ID,
	}
}

// file returns nil if the node is gone.
func (fs *fileSystem) file(id uint64) File {
	fs.mu.RLock()
	defer fs.mu.RUnlock()
	if n := fs.byID[id]; n != nil {
		return n.file
	}
	return nil
}

// unlink reports whether the kernel was ever told of the name.
func (fs *fileSystem) unlink(name string) bool {
	fs.mu.Lock()
	defer fs.mu.Unlock()
	n := fs.byName[name]
	if n != nil {
		delete(fs.byName, name)
		n.unlinked = true
		fs.dropIfUnused(n)
	}
	return n != nil
}

// countOpens returns the node's file, or nil if it is gone.
func (fs *fileSystem) countOpens(id uint64, change int) File {
	fs.mu.Lock()
	defer fs.mu.Unlock()
	n := fs.byID[id]
	if n == nil {
		return nil
	}
	n.opens += change
	fs.dropIfUnused(n)
	return n.file
}

func (fs *fileSystem) dropIfUnused(n *node) {
	if n.unlinked && n.opens == 0 {
		delete(fs.byID, n.id)
	}
}

func (fs *fileSystem) Lookup(_ <-chan struct{}, _ *fuse.InHeader, name string, out *fuse.EntryOut) fuse.Status {
	file := fs.find(name)
	if file == nil {
		return fuse.ENOENT
	}
	fs.mu.Lock()
	defer fs.mu.Unlock()
	n := fs.byName[name]
	if n != nil && n.file != file {
		n.unlinked = true
		fs.dropIfUnused(n)
	}
	if n == nil || n.unlinked {
		fs.lastID++
		n = &node{id: fs.lastID, file: file}
		fs.byName[name], fs.byID[n.id] = n, n
	}
	out.NodeId, out.Attr = n.id, fs.attributes(n.id, file)
	out.SetEntryTimeout(attributeLife)
	out.SetAttrTimeout(attributeLife)
	return fuse.OK
}

// attributes has a mode that spares a jail the attempt to change it. The kernel does not check it: whoever reaches a file may open it.
func (fs *fileSystem) attributes(id uint64, file File) fuse.Attr {
	return fuse.Attr{Ino: id, Mode: unix.S_IFREG | 0o666, Nlink: 1, Owner: fs.owner, Size: uint64(file.Size()), Blksize: 4096}
}

func (fs *fileSystem) GetAttr(_ <-chan struct{}, in *fuse.GetAttrIn, out *fuse.AttrOut) fuse.Status {
	switch file := fs.file(in.NodeId); {
	case in.NodeId == fuse.FUSE_ROOT_ID:
		out.Attr = fuse.Attr{Ino: in.NodeId, Mode: unix.S_IFDIR | 0o700, Nlink: 2, Owner: fs.owner}
	case file == nil:
		return fuse.ENOENT
	default:
		out.Attr = fs.attributes(in.NodeId, file)
	}
	out.SetTimeout(attributeLife)
	return fuse.OK
}

func (*fileSystem) SetAttr(<-chan struct{}, *fuse.SetAttrIn, *fuse.AttrOut) fuse.Status {
	return fuse.EPERM
}

func (*fileSystem) OpenDir(<-chan struct{}, *fuse.OpenIn, *fuse.OpenOut) fuse.Status { return fuse.OK }

// ReadDir lists nothing, so that a backup of the data directory does not read every disk at its full size.
func (*fileSystem) ReadDir(<-chan struct{}, *fuse.ReadIn, *fuse.DirEntryList) fuse.Status {
	return fuse.OK
}

func (*fileSystem) StatFs(_ <-chan struct{}, _ *fuse.InHeader, out *fuse.StatfsOut) fuse.Status {
	*out = fuse.StatfsOut{Bsize: 4096, Frsize: 4096, NameLen: unix.NAME_MAX}
	return fuse.OK
}
