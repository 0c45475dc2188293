package files

import (
	"archive/tar"
	"bytes"
	"context"
	"errors"
	"io"
	"io/fs"
	"os"
	"path"
	"slices"
	"syscall"
	"time"

	"golang.org/x/sys/unix"
)

// Files of /proc and /sys claim a size of 0 or one page, so such files are measured by reading them.
const (
	doubtfulSize = 4096
	maxMeasured  = 4 << 20
)

// kernelDirs are archived empty, unless one of them is asked for.
var kernelDirs = []string{"/proc", "/sys", "/dev"}

// Archive writes a tar of a directory's contents. A directory comes before what is in it.
func Archive(ctx context.Context, dir string, output io.Writer) error {
	archive := tar.NewWriter(output)
	if err := archiver(ctx, archive).children(dir, ""); err != nil {
		return err
	}
	return archive.Close()
}

func archiver(ctx context.Context, archive *tar.Writer) walker {
	return walker{ctx: ctx, add: func(header *tar.Header, content io.Reader) error {
		header.ModTime = header.ModTime.Truncate(time.Second) // the writer would round it into the future
		if err := archive.WriteHeader(header); err != nil || content == nil {
			return err
		}
		_, err := pour(archive, content)
		return err
	}}
}

// walker turns a tree into the entries of an archive. It follows no link.
type walker struct {
	ctx context.Context
	// add gets content for regular files alone.
	add func(header *tar.Header, content io.Reader) error
	// image is set for an export.
	image *imageWalk
}

func (w walker) children(dir, prefix string) error {
	return eachChild(dir, walkedNames, func(name string, info fs.FileInfo) error {
		err := w.visit(name, prefix+path.Base(name), info)
		if failure, ok := errors.AsType[*fs.PathError](err); ok && failure.Path == name && errors.Is(err, fs.ErrNotExist) {
			return nil // it was removed meanwhile
		}
		return err
	})
}

// visit adds the file or tree at name under the name as.
func (w walker) visit(name, as string, info fs.FileInfo) (err error) {
	if err := w.ctx.Err(); err != nil {
		return err
	}
	status := info.Sys().(*syscall.Stat_t)
	header := &tar.Header{Name: as, Mode: int64(status.Mode & 0o7777), Uid: int(status.Uid), Gid: int(status.Gid), ModTime: info.ModTime()}
	if w.image != nil {
		if isAgents(name, info) {
			return nil
		} else if w.image.describe(name, status, header); header.Typeflag == tar.TypeLink {
			return w.add(header, nil)
		}
	}
	switch status.Mode & unix.S_IFMT {
	case unix.S_IFREG:
		return w.addFile(name, header)
	case unix.S_IFDIR:
		header.Typeflag, header.Name = tar.TypeDir, as+"/"
		if err := w.add(header, nil); err != nil || slices.Contains(kernelDirs, name) {
			return err
		}
		return w.children(name, as+"/")
	case unix.S_IFLNK:
		header.Typeflag = tar.TypeSymlink
		if header.Linkname, err = os.Readlink(name); err != nil {
			return err
		}
	case unix.S_IFIFO:
		header.Typeflag = tar.TypeFifo
	case unix.S_IFCHR:
		header.Typeflag = tar.TypeChar
	case unix.S_IFBLK:
		header.Typeflag = tar.TypeBlock
	default:
		return nil // tar has no sockets
	}
	header.Devmajor, header.Devminor = int64(unix.Major(status.Rdev)), int64(unix.Minor(status.Rdev))
	return w.add(header, nil)
}

func (w walker) addFile(name string, header *tar.Header) error {
	file, err := os.OpenFile(name, os.O_RDONLY|unix.O_NONBLOCK|unix.O_NOFOLLOW, 0)
	if err != nil {
		return err
	}
	defer file.Close()
	defer context.AfterFunc(w.ctx, func() { file.Close() })()
	info, err := file.Stat()
	if err != nil {
		return err
	}
	header.Typeflag, header.Size = tar.TypeReg, info.Size()
	if header.Size == 0 || header.Size == doubtfulSize {
		content, err := io.ReadAll(io.LimitReader(file, maxMeasured+1))
		if err != nil {
			return err
		} else if len(content) > maxMeasured {
			return Refuse(unix.EINVAL, "%s does not tell its size: read it on its own", name)
		}
		header.Size = int64(len(content))
		return w.add(header, bytes.NewReader(content))
	}
	// A file that grows is taken as long as it was.
	content := &io.LimitedReader{R: file, N: header.Size}
	if err := w.add(header, content); err != nil || content.N == 0 {
		return err
	}
	return Refuse(unix.EBUSY, "%s shrank while it was being read", name)
}
