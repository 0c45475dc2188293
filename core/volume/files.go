package volume

import (
	"context"
	"errors"
	"io"
	"os"
	"path"
	"strings"

	"golang.org/x/sys/unix"

	"github.com/forkd/forkd/core/errdefs"
	"github.com/forkd/forkd/core/guest"
	"github.com/forkd/forkd/core/guest/wire"
	"github.com/forkd/forkd/core/tenant"
)

// maxLinks is Linux's limit on the symbolic links in one path.
const maxLinks = 40

// Files reaches a volume's files with no VM. Its methods are those of guest.Client,
// and a path starts at the volume's root, with or without a slash.
type Files struct {
	*tree
	// drafts is the directory in which a file waits until it is whole.
	drafts string
}

// Use runs work on the files of one of the caller's volumes.
func (m *Manager) Use(ctx context.Context, name string, work func(Files) error) error {
	f, err := m.find(tenant.Caller(ctx), name)
	if err != nil {
		return err
	}
	t, err := f.openTree()
	if errors.Is(err, os.ErrNotExist) {
		return notFound(name)
	} else if err != nil {
		return err
	}
	defer t.root.Close()
	return work(Files{t, m.path(draftsDir)})
}

// explain names the caller's path, and no path of the host.
func explain(name string, err error) error {
	if errno, ok := errors.AsType[unix.Errno](err); ok && !errors.As(err, new(errdefs.Class)) {
		return guest.FileErrorf(errno, "%.4096s: %w", path.Join("/", name), errno)
	}
	return err
}

// resolve returns a path without links or dots, as find takes it. The root cannot do this, because of deadEnd.
func (f Files) resolve(name string, follow bool) (string, error) {
	if err := guest.CheckPath("path", name); err != nil {
		return "", err
	}
	var resolved []string
	for parts, links := strings.Split(strings.TrimRight(name, "/"), "/"), 0; len(parts) > 0; {
		part := parts[0]
		switch parts = parts[1:]; {
		case part == "" || part == ".":
			continue
		case part == ".." && len(resolved) == 0:
			return "", errdefs.Invalid.Errorf("%.300q leads out of the volume", name)
		case part == "..":
			resolved = resolved[:len(resolved)-1]
			continue
		}
		if resolved = append(resolved, part); len(parts) == 0 && !follow {
			break
		}
		target, err := f.root.Readlink(path.Join(resolved...))
		if err != nil {
			continue // it is no link, and the caller will meet any other fault
		}
		if target = strings.TrimPrefix(target, deadEnd); path.IsAbs(target) {
			return "", errdefs.Invalid.Errorf("%.300q leads out of the volume, through a link to %.300q", name, target)
		} else if links++; links > maxLinks {
			return "", unix.ELOOP
		}
		resolved, parts = resolved[:len(resolved)-1], append(strings.Split(target, "/"), parts...)
	}
	return path.Join(resolved...), nil
}

// onFile gives work the file that name leads to, and its path.
func (f Files) onFile(name string, follow bool, work func(found *os.File, path string) error) (err error) {
	defer func() { err = explain(name, err) }()
	resolved, err := f.resolve(name, follow)
	if err != nil {
		return err
	}
	found, err := f.find(resolved)
	if err != nil {
		return err
	}
	defer found.Close()
	return work(found, resolved)
}

// How onPlace treats a path.
const (
	followLast = 1 << iota
	makeParents
)

// onPlace gives work the place that name leads to, which may be vacant.
func (f Files) onPlace(name string, how int, work func(place) error) (err error) {
	defer func() { err = explain(name, err) }()
	resolved, err := f.resolve(name, how&followLast != 0)
	if err != nil {
		return err
	} else if resolved == "" {
		return guest.FileErrorf(unix.EISDIR, "%.300q is the volume's root: name something in it", name)
	}
	parent, base := path.Split(resolved)
	dir, err := f.findDir(strings.TrimSuffix(parent, "/"), how&makeParents != 0)
	if err != nil {
		return err
	}
	defer dir.Close()
	return work(place{dir, base})
}

func (f Files) findDir(resolved string, create bool) (*os.File, error) {
	dir, err := f.find(resolved)
	if !create || resolved == "" || !errors.Is(err, unix.ENOENT) {
		return dir, err
	}
	parent, base := path.Split(resolved)
	if dir, err = f.findDir(strings.TrimSuffix(parent, "/"), true); err != nil {
		return nil, err
	}
	defer dir.Close()
	if err := f.mkdir(place{dir, base}, dirMode); err != nil && !errors.Is(err, unix.EEXIST) {
		return nil, err
	}
	return f.find(resolved)
}

// ReadFile copies a regular file to output.
func (f Files) ReadFile(name string, output io.Writer) error {
	return f.onFile(name, true, func(found *os.File, _ string) error {
		file, err := reopen(found, unix.S_IFREG, unix.O_RDONLY)
		if err != nil {
			return err
		}
		defer file.Close()
		_, err = io.Copy(output, file)
		return err
	})
}

// WriteFile makes or replaces a file, and its parents, in one step. The mode is chmod's, or guest.KeepMode.
func (f Files) WriteFile(name string, mode uint32, content io.Reader) error {
	if strings.HasSuffix(name, "/") {
		return guest.FileErrorf(unix.EISDIR, "path: %.300q names a directory, not a file", name)
	}
	return f.onPlace(name, followLast|makeParents, func(at place) error {
		old, err := statAt(at.dir, at.name)
		switch {
		case isKind(old, unix.S_IFDIR):
			return unix.EISDIR
		case mode == guest.KeepMode && err == nil:
			mode = old.GetMode()
		case mode == guest.KeepMode:
			mode = fileMode
		}
		return f.publish(at, content, mode, nil)
	})
}

func describe(dir *os.File, name, fullPath string, attr *wire.VolumeAttr) *wire.FileEntry {
	described := &wire.FileEntry{
		Path: []byte("/" + fullPath), Mode: attr.GetMode(), Size: int64(attr.GetSize()),
		ModifiedUnixMicros: attr.GetModified() / 1000, Owner: "root", Group: "root",
	}
	if isKind(attr, unix.S_IFLNK) {
		target, _ := readLink(dir, name) // it may be gone
		described.Target = []byte(target)
	}
	return described
}

// Stat describes a file. With follow, that is the one that a link leads to.
func (f Files) Stat(name string, follow bool) (described *wire.FileEntry, err error) {
	err = f.onFile(name, follow, func(found *os.File, resolved string) error {
		attr, err := statAt(found, "")
		described = describe(found, "", resolved, attr)
		return err
	})
	return described, err
}

// ListDir calls each for every name in a directory.
func (f Files) ListDir(name string, each func(*wire.FileEntry) error) error {
	return f.onFile(name, true, func(found *os.File, resolved string) error {
		return eachChild(found, "", func(e entry) error { return each(describe(e.dir, e.name, path.Join(resolved, e.name), e.attr)) })
	})
}

// Remove deletes a file, a link, or a directory with all in it.
func (f Files) Remove(name string) error {
	if base := path.Base(name); name != "" && (base == "." || base == "..") {
		return errdefs.Invalid.Errorf(`path: %.300q ends in "." or "..": name the directory to remove`, name)
	}
	return f.onPlace(name, 0, func(at place) error { return f.removeAll(entry{place: at}) })
}

func (f Files) removeAll(e entry) error {
	if err := f.unlink(e.place, 0); !errors.Is(err, unix.EISDIR) {
		return err
	}
	if err := e.eachChild(f.removeAll); err != nil {
		return err
	}
	return f.unlink(e.place, unix.AT_REMOVEDIR)
}

// Move gives a file or directory a new name, and makes that name's parents.
func (f Files) Move(from, to string) error {
	return f.onPlace(from, 0, func(source place) error {
		if _, err := statAt(source.dir, source.name); err != nil {
			return err
		}
		return f.onPlace(to, makeParents, func(target place) error { return f.rename(source, target, 0) })
	})
}

// Mkdir makes a directory and its parents. It may exist already.
func (f Files) Mkdir(name string) error {
	resolved, err := f.resolve(name, true)
	if err != nil {
		return explain(name, err)
	}
	dir, err := f.findDir(resolved, true)
	if err != nil {
		return explain(name, err)
	}
	defer dir.Close()
	if attr, _ := statAt(dir, ""); !isKind(attr, unix.S_IFDIR) {
		return guest.FileErrorf(unix.EEXIST, "/%.4096s exists, and is not a directory", resolved)
	}
	return nil
}
