package fusefs

import (
	"errors"
	"io"
	"log/slog"
	"syscall"

	"github.com/hanwen/go-fuse/v2/fuse"
	"golang.org/x/sys/unix"
)

// File has a fixed size. Unless it is Writable it never changes, and all who open it share its page cache.
type File interface {
	// ReadAt is asked only for bytes within the size.
	io.ReaderAt
	Size() int64
	// Hold is called when a process opens the file, and reports whether it may.
	Hold() bool
	// Release is called when that process has closed and unmapped it.
	Release()
}

// Writable is a File that is not cached: each write arrives before the writer's call returns.
type Writable interface {
	File
	io.WriterAt
	Sync() error
}

// Sparse is a File that knows its holes.
type Sparse interface {
	// NextData and NextHole return the first such offset from the given one on, or else the size.
	NextData(offset int64) int64
	NextHole(offset int64) int64
}

// Primed is a File that puts some of its pages in the page cache when it is opened, before any can be read.
type Primed interface {
	Prime(store func(pages []byte, offset int64) (stored bool))
}

func (fs *fileSystem) Init(server *fuse.Server) { fs.server = server }

func (fs *fileSystem) Open(_ <-chan struct{}, in *fuse.OpenIn, out *fuse.OpenOut) fuse.Status {
	file := fs.countOpens(in.NodeId, 1)
	if file == nil {
		return fuse.ENOENT
	}
	_, writable := file.(Writable)
	refusal := fuse.ENOENT
	switch {
	case !writable && in.Flags&unix.O_ACCMODE == unix.O_WRONLY: // O_RDWR must pass: QEMU asks for it even to map privately
		refusal = fuse.EROFS
	case file.Hold():
		if primed, is := file.(Primed); is {
			primed.Prime(func(pages []byte, offset int64) bool {
				return fs.server.InodeNotifyStoreCache(in.NodeId, offset, pages).Ok()
			})
		}
		out.OpenFlags = fuse.FOPEN_KEEP_CACHE | fuse.FOPEN_NOFLUSH
		if writable {
			out.OpenFlags = fuse.FOPEN_DIRECT_IO | fuse.FOPEN_NOFLUSH
		}
		return fuse.OK
	}
	fs.countOpens(in.NodeId, -1)
	return refusal
}

func (fs *fileSystem) Release(_ <-chan struct{}, in *fuse.ReleaseIn) {
	if file := fs.countOpens(in.NodeId, -1); file != nil {
		file.Release()
	}
}

func (fs *fileSystem) Read(_ <-chan struct{}, in *fuse.ReadIn, buffer []byte) (fuse.ReadResult, fuse.Status) {
	file, offset := fs.file(in.NodeId), int64(in.Offset)
	if file == nil {
		return nil, fuse.EBADF
	}
	if offset >= file.Size() {
		return fuse.ReadResultData(nil), fuse.OK
	}
	buffer = buffer[:min(int64(in.Size), file.Size()-offset)]
	if _, err := file.ReadAt(buffer, offset); err != nil {
		return nil, status(err)
	}
	return fuse.ReadResultData(buffer), fuse.OK
}

// GetXAttr keeps writes to a read-only file out of the shared page cache. The kernel copies them there before
// it calls Write, too late to refuse. But first it must strip a file's capabilities, so it is told of some.
func (fs *fileSystem) GetXAttr(_ <-chan struct{}, in *fuse.InHeader, name string, value []byte) (uint32, fuse.Status) {
	file := fs.file(in.NodeId)
	if _, writable := file.(Writable); file == nil || writable || name != "security.capability" || len(value) > 0 {
		return 0, fuse.ENOATTR
	}
	return 1, fuse.OK
}

func (*fileSystem) RemoveXAttr(<-chan struct{}, *fuse.InHeader, string) fuse.Status {
	return fuse.EROFS
}

func (fs *fileSystem) Write(_ <-chan struct{}, in *fuse.WriteIn, data []byte) (uint32, fuse.Status) {
	file, writable := fs.file(in.NodeId).(Writable)
	offset, length := int64(in.Offset), int64(len(data))
	if !writable {
		return 0, fuse.EROFS
	}
	if offset > file.Size()-length {
		return 0, fuse.Status(unix.EFBIG)
	}
	if _, err := file.WriteAt(data, offset); err != nil {
		return 0, status(err)
	}
	return uint32(length), fuse.OK
}

func (fs *fileSystem) Fsync(_ <-chan struct{}, in *fuse.FsyncIn) fuse.Status {
	if file, writable := fs.file(in.NodeId).(Writable); writable {
		return status(file.Sync())
	}
	return fuse.OK
}

func (fs *fileSystem) Lseek(_ <-chan struct{}, in *fuse.LseekIn, out *fuse.LseekOut) fuse.Status {
	file, offset := fs.file(in.NodeId), int64(in.Offset)
	if file == nil {
		return fuse.EBADF
	}
	if offset < 0 || offset >= file.Size() {
		return fuse.Status(unix.ENXIO)
	}
	switch sparse, isSparse := file.(Sparse); {
	case isSparse && in.Whence == unix.SEEK_HOLE:
		offset = sparse.NextHole(offset)
	case isSparse:
		if offset = sparse.NextData(offset); offset == file.Size() {
			return fuse.Status(unix.ENXIO)
		}
	case in.Whence == unix.SEEK_HOLE:
		offset = file.Size()
	}
	out.Offset = uint64(offset)
	return fuse.OK
}

// status passes on a lack of space. Any other error number would describe a file that the caller never saw.
func status(err error) fuse.Status {
	if err == nil {
		return fuse.OK
	}
	for _, full := range []syscall.Errno{unix.ENOSPC, unix.EDQUOT} {
		if errors.Is(err, full) {
			return fuse.Status(full)
		}
	}
	slog.Error("serving a file", "error", err)
	return fuse.EIO
}
