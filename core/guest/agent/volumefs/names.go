package volumefs

import (
	"github.com/hanwen/go-fuse/v2/fuse"
	"golang.org/x/sys/unix"

	"github.com/forkd/forkd/core/guest/wire"
)

// smallestEntry is the least that one name takes of the kernel's buffer, with its attributes.
const smallestEntry = 160

func (fs *fileSystem) Lookup(_ <-chan struct{}, header *fuse.InHeader, name string, out *fuse.EntryOut) fuse.Status {
	return fs.askEntry(header, name, &wire.VolumeCall{Op: wire.VolumeOp_VOLUME_OP_LOOKUP}, out)
}

func (fs *fileSystem) Mkdir(_ <-chan struct{}, in *fuse.MkdirIn, name string, out *fuse.EntryOut) fuse.Status {
	return fs.askEntry(&in.InHeader, name, &wire.VolumeCall{Op: wire.VolumeOp_VOLUME_OP_MKDIR, Mode: &in.Mode}, out)
}

// Mknod makes regular files alone.
func (fs *fileSystem) Mknod(_ <-chan struct{}, in *fuse.MknodIn, name string, out *fuse.EntryOut) fuse.Status {
	if in.Mode&unix.S_IFMT != unix.S_IFREG {
		return fuse.EPERM
	}
	return fs.askEntry(&in.InHeader, name, &wire.VolumeCall{Op: wire.VolumeOp_VOLUME_OP_CREATE, Mode: &in.Mode, Flags: unix.O_EXCL}, out)
}

func (fs *fileSystem) Symlink(_ <-chan struct{}, header *fuse.InHeader, target, name string, out *fuse.EntryOut) fuse.Status {
	return fs.askEntry(header, name, &wire.VolumeCall{Op: wire.VolumeOp_VOLUME_OP_SYMLINK, Data: []byte(target)}, out)
}

func (fs *fileSystem) Link(_ <-chan struct{}, in *fuse.LinkIn, name string, out *fuse.EntryOut) fuse.Status {
	return fs.askEntry(&in.InHeader, name, &wire.VolumeCall{Op: wire.VolumeOp_VOLUME_OP_LINK, Other: fs.describe(in.Oldnodeid)}, out)
}

func (fs *fileSystem) Readlink(_ <-chan struct{}, header *fuse.InHeader) ([]byte, fuse.Status) {
	answer, status := fs.ask(header.NodeId, &wire.VolumeCall{Op: wire.VolumeOp_VOLUME_OP_READLINK})
	return answer.GetData(), status
}

func (fs *fileSystem) Unlink(_ <-chan struct{}, header *fuse.InHeader, name string) fuse.Status {
	_, status := fs.ask(header.NodeId, &wire.VolumeCall{Op: wire.VolumeOp_VOLUME_OP_UNLINK, Name: []byte(name)})
	return status
}

func (fs *fileSystem) Rmdir(_ <-chan struct{}, header *fuse.InHeader, name string) fuse.Status {
	_, status := fs.ask(header.NodeId, &wire.VolumeCall{Op: wire.VolumeOp_VOLUME_OP_RMDIR, Name: []byte(name)})
	return status
}

// Rename is answered with what has the new name, and after an exchange with what has the old one too.
func (fs *fileSystem) Rename(_ <-chan struct{}, in *fuse.RenameIn, from, to string) fuse.Status {
	answer, status := fs.ask(in.NodeId, &wire.VolumeCall{
		Op: wire.VolumeOp_VOLUME_OP_RENAME, Name: []byte(from), Other: fs.describe(in.Newdir), OtherName: []byte(to), Flags: in.Flags,
	})
	fs.mu.Lock()
	defer fs.mu.Unlock()
	dirs := []uint64{in.Newdir, in.NodeId}
	for i, entry := range answer.GetEntries() {
		if n := fs.identities[identify(entry.GetAttr())]; n != nil {
			n.parent, n.name = fs.nodes[dirs[i]], string(entry.GetName())
		}
	}
	return status
}

func (fs *fileSystem) OpenDir(_ <-chan struct{}, _ *fuse.OpenIn, out *fuse.OpenOut) fuse.Status {
	out.Fh = fs.host.lastID.Add(1)
	return fuse.OK
}

func (fs *fileSystem) ReleaseDir(in *fuse.ReleaseIn) {
	fs.mu.Lock()
	defer fs.mu.Unlock()
	delete(fs.listEnds, in.Fh)
}

func (fs *fileSystem) FsyncDir(_ <-chan struct{}, in *fuse.FsyncIn) fuse.Status {
	_, status := fs.ask(in.NodeId, &wire.VolumeCall{Op: wire.VolumeOp_VOLUME_OP_SYNC})
	return status
}

func (fs *fileSystem) ReadDirPlus(_ <-chan struct{}, in *fuse.ReadIn, out *fuse.DirEntryList) fuse.Status {
	fs.mu.Lock()
	end, ended := fs.listEnds[in.Fh]
	fs.mu.Unlock()
	if ended && end == in.Offset {
		return fuse.OK
	}
	answer, status := fs.ask(in.NodeId, &wire.VolumeCall{
		Op: wire.VolumeOp_VOLUME_OP_LIST, Offset: int64(in.Offset), Size: new(int64(in.Size / smallestEntry)),
	})
	for _, entry := range answer.GetEntries() {
		name, attr := string(entry.GetName()), entry.GetAttr()
		added := out.AddDirLookupEntry(fuse.DirEntry{Name: name, Mode: attr.GetMode(), Ino: attr.GetInode(), Off: uint64(entry.GetNext())})
		if added == nil {
			return fuse.OK
		} else if name != "." && name != ".." {
			fs.enter(&in.InHeader, name, attr, added)
		}
	}
	if answer.GetLast() {
		fs.mu.Lock()
		defer fs.mu.Unlock()
		fs.listEnds[in.Fh] = out.Offset
	}
	return status
}
