package files

import (
	"archive/tar"
	"errors"
	"fmt"
	"io"
	"path"
	"slices"
	"strings"

	"golang.org/x/sys/unix"

	"github.com/forkd/forkd/core/base/tarutil"
)

// ExtractOptions say how much of an archive to believe.
type ExtractOptions struct {
	// KeepOwners takes owners and setuid bits from the archive.
	KeepOwners bool
	// Layer applies the archive as a layer of an OCI image. It implies KeepOwners.
	Layer bool
	// Copy applies it as a Dockerfile's COPY, which is a layer that removes nothing and follows links to directories.
	Copy bool
}

func (o ExtractOptions) isImage() bool { return o.Layer || o.Copy }

// Extract unpacks a tar in a directory, which it makes if need be, and writes nothing outside it.
func Extract(dir string, archive io.Reader, options ExtractOptions) error {
	x := &extractor{ExtractOptions: options}
	defer x.close()
	if err := tarutil.Unpack(archive, func() error { return x.open(dir) }, x.add); errors.Is(err, tarutil.ErrMalformed) {
		return Refuse(unix.EINVAL, "%v", err)
	} else if err != nil {
		return err
	}
	return x.settle("")
}

// place is where an entry goes.
type place struct {
	// dir is the open parent of path, which has no link in it, and whose last part is name.
	dir        int
	path, name string
}

type extractor struct {
	ExtractOptions
	resolver resolver
	// parent is the last entry's directory, which most entries share.
	parent struct {
		given, path string
		fd          int
	}
	// unsettled are the nested directories that get their mode and time once their contents are in.
	unsettled []unsettledDir
	written   pathSet
}

type unsettledDir struct {
	path   string
	header *tar.Header
}

// open makes the directory to unpack in.
func (x *extractor) open(dir string) error {
	root, err := resolver{root: "/", create: true}.follow(dir)
	if err == nil {
		x.parent.fd, err = openDir(root)
	}
	if err != nil {
		return failed(dir, err)
	}
	x.KeepOwners, x.resolver, x.written = x.KeepOwners || x.isImage(), resolver{root: root, layer: x.isImage()}, pathSet{}
	x.parent.given, x.parent.path = ".", root
	return nil
}

func (x *extractor) close() {
	if x.parent.path != "" {
		unix.Close(x.parent.fd)
	}
	x.parent.given, x.parent.path = "", ""
}

// entryName drops a leading slash, as tar does.
func entryName(name string) (string, error) {
	if slices.Contains(strings.Split(name, "/"), "..") {
		return "", Refuse(unix.EINVAL, `its path has ".." in it`)
	}
	return path.Clean(strings.TrimLeft(name, "/")), nil
}

// add makes one entry.
func (x *extractor) add(header *tar.Header, content io.Reader) error {
	err := x.addEntry(header, content)
	if errors.Is(err, errShielded) {
		return nil
	} else if _, ok := errors.AsType[Refusal](err); ok {
		return fmt.Errorf("the archive's entry %.300q is refused: %w", header.Name, err)
	}
	return failed(path.Join(x.resolver.root, header.Name), err)
}

func (x *extractor) addEntry(header *tar.Header, content io.Reader) error {
	name, err := entryName(header.Name)
	if err != nil || name == "." || header.Typeflag == tar.TypeXGlobalHeader {
		return err
	}
	if x.Layer && strings.Contains("/"+name, "/"+whiteoutPrefix) {
		return x.whiteout(name)
	}
	at, err := x.locate(name)
	if err != nil {
		return err
	}
	if x.isImage() && shielded(at.path) {
		return errShielded
	} else if x.Layer {
		x.written.add(at.path)
	}
	if err := x.settle(at.path); err != nil {
		return err
	}
	switch header.Typeflag {
	case tar.TypeReg, tar.TypeGNUSparse, tar.TypeCont:
		return x.addFile(at, header, content)
	case tar.TypeDir:
		return x.addDir(at, name, header)
	case tar.TypeLink:
		return x.addHardLink(at, header)
	case tar.TypeSymlink:
		return x.addNode(at, header, func() error { return unix.Symlinkat(header.Linkname, at.dir, at.name) })
	case tar.TypeFifo, tar.TypeChar, tar.TypeBlock:
		kind := map[byte]uint32{tar.TypeFifo: unix.S_IFIFO, tar.TypeChar: unix.S_IFCHR, tar.TypeBlock: unix.S_IFBLK}[header.Typeflag]
		device := unix.Mkdev(uint32(header.Devmajor), uint32(header.Devminor))
		return x.addNode(at, header, func() error { return unix.Mknodat(at.dir, at.name, kind, int(device)) })
	}
	return Refuse(unix.EINVAL, "its type %q is unknown", header.Typeflag)
}

// locate makes an entry's parents. The result is good until the next call.
func (x *extractor) locate(name string) (place, error) {
	if given := path.Dir(name); given != x.parent.given {
		x.close()
		making := x.resolver
		making.create = true
		dir, err := making.follow(given)
		if err != nil {
			return place{}, err
		}
		if x.parent.fd, err = openDir(dir); err != nil {
			return place{}, err
		}
		x.parent.given, x.parent.path = given, dir
	}
	return place{dir: x.parent.fd, path: path.Join(x.parent.path, path.Base(name)), name: path.Base(name)}, nil
}

// settle finishes the directories that next is not in, or all if it is empty.
func (x *extractor) settle(next string) error {
	for len(x.unsettled) > 0 {
		last := x.unsettled[len(x.unsettled)-1]
		if next != last.path && within(next, last.path) {
			break
		}
		x.unsettled = x.unsettled[:len(x.unsettled)-1]
		fd, err := openDir(last.path)
		if errors.Is(err, unix.ENOENT) {
			continue
		}
		if err == nil {
			err = x.setAttributes(fd, last.header)
			unix.Close(fd)
		}
		if err != nil {
			return failed(last.path, err)
		}
	}
	return nil
}
