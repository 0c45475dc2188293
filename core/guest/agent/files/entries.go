package files

import (
	"archive/tar"
	"errors"
	"io"
	"os"
	"path"
	"strings"

	"golang.org/x/sys/unix"
)

const xattrRecord = "SCHILY.xattr."

func (x *extractor) addFile(at place, header *tar.Header, content io.Reader) error {
	file, err := newDraft(at.dir, at.path)
	if err != nil {
		return err
	}
	defer file.close()
	if _, err := pour(file, content); err != nil {
		return err
	}
	if err := x.setAttributes(int(file.Fd()), header); err != nil {
		return err
	}
	return x.create(at, func() error { return file.publish(at.name) })
}

// create tries again after removing what is in the way. Only a layer may remove a directory.
func (x *extractor) create(at place, attempt func() error) error {
	err := attempt()
	if !errors.Is(err, unix.EEXIST) && !errors.Is(err, unix.EISDIR) {
		return err
	}
	x.parent.given = "" // the way there may have led through what goes now
	if err = unix.Unlinkat(at.dir, at.name, 0); errors.Is(err, unix.EISDIR) {
		if !x.Layer {
			return Refuse(unix.EEXIST, "%s is a directory", at.path)
		}
		err = os.RemoveAll(at.path)
	}
	if err != nil {
		return err
	}
	return attempt()
}

func (x *extractor) addDir(at place, name string, header *tar.Header) error {
	mkdir := func() error { return unix.Mkdirat(at.dir, at.name, uint32(header.Mode)&dirMode|0o700) }
	err := mkdir()
	if errors.Is(err, unix.EEXIST) {
		if !x.Layer && (!x.Copy || !isDir(at.path)) {
			return x.requireDir(name) // it is left as it is
		}
		if err = nil; !isDir(at.path) {
			err = x.create(at, mkdir)
		}
	}
	if err == nil {
		x.unsettled = append(x.unsettled, unsettledDir{at.path, header})
	}
	return err
}

func (x *extractor) requireDir(name string) error {
	dir, err := x.resolver.follow(name)
	if err == nil && !isDir(dir) {
		return Refuse(unix.EEXIST, "%s exists, and is not a directory", dir)
	}
	return err
}

func isDir(name string) bool {
	info, err := os.Lstat(name)
	return err == nil && info.IsDir()
}

func (x *extractor) addHardLink(at place, header *tar.Header) error {
	name, err := entryName(header.Linkname)
	if err != nil {
		return err
	}
	dir, err := x.resolver.follow(path.Dir(name))
	source := path.Join(dir, path.Base(name))
	if err == nil {
		if x.isImage() && shielded(source) {
			return errShielded
		}
		_, err = os.Lstat(source)
	}
	if errors.Is(err, unix.ENOENT) {
		return Refuse(unix.EINVAL, "it is a hard link to %.300q, which is missing", header.Linkname)
	} else if err != nil || source == at.path {
		return err
	}
	parent, err := openDir(dir)
	if err != nil {
		return err
	}
	defer unix.Close(parent)
	return x.create(at, func() error { return unix.Linkat(parent, path.Base(name), at.dir, at.name, 0) })
}

// addNode is for links, FIFOs and devices.
func (x *extractor) addNode(at place, header *tar.Header, attempt func() error) error {
	if err := x.create(at, attempt); err != nil {
		return err
	}
	fd, err := unix.Openat(at.dir, at.name, unix.O_PATH|unix.O_NOFOLLOW|unix.O_CLOEXEC, 0)
	if err != nil {
		return err
	}
	defer unix.Close(fd)
	return x.setAttributes(fd, header)
}

// setAttributes goes by descriptor, which no link can lead astray. A change of
// owner clears setuid bits and capabilities, so it comes first.
func (x *extractor) setAttributes(fd int, header *tar.Header) error {
	mode := uint32(header.Mode) & (0o777 | unix.S_ISVTX)
	if x.KeepOwners {
		mode = uint32(header.Mode) & 0o7777
		if err := unix.Fchownat(fd, "", header.Uid, header.Gid, unix.AT_EMPTY_PATH); err != nil {
			return err
		}
	}
	if header.Typeflag != tar.TypeSymlink {
		err := unix.Fchmod(fd, mode)
		if errors.Is(err, unix.EBADF) { // it was opened with O_PATH
			err = unix.Chmod(descriptorPath(fd), mode)
		}
		if err == nil && x.isImage() {
			err = setXattrs(fd, header)
		}
		if err != nil {
			return err
		}
	}
	modified := unix.Timespec{Sec: header.ModTime.Unix(), Nsec: int64(header.ModTime.Nanosecond())}
	return unix.UtimesNanoAt(fd, "", []unix.Timespec{modified, modified}, unix.AT_EMPTY_PATH)
}

func setXattrs(fd int, header *tar.Header) error {
	for record, value := range header.PAXRecords {
		name, isXattr := strings.CutPrefix(record, xattrRecord)
		// These are the notes of the builder's own overlay.
		if !isXattr || strings.HasPrefix(name, "trusted.overlay.") {
			continue
		}
		// Images built on other systems carry kinds that Linux lacks.
		err := unix.Setxattr(descriptorPath(fd), name, []byte(value), 0)
		if err != nil && !errors.Is(err, unix.EOPNOTSUPP) && !errors.Is(err, unix.EPERM) {
			return err
		}
	}
	return nil
}
