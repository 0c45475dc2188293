package volume

import (
	"archive/tar"
	"context"
	"errors"
	"io"
	"os"
	"path"
	"path/filepath"
	"slices"
	"strings"
	"time"

	"golang.org/x/sys/unix"

	"github.com/forkd/forkd/core/base/tarutil"
	"github.com/forkd/forkd/core/errdefs"
)

// draftStep is how much of a file is written before it is counted.
const draftStep = 1 << 20

// publish puts a whole file in its place. Until then no guest sees it, and it counts all the same.
func (f Files) publish(at place, content io.Reader, mode uint32, modified *int64) (err error) {
	if err := os.MkdirAll(f.drafts, 0o700); err != nil {
		return err
	}
	drafts, err := os.Open(f.drafts)
	if err != nil {
		return err
	}
	defer drafts.Close()
	draft, err := os.CreateTemp(f.drafts, "")
	if err != nil {
		return err
	}
	defer draft.Close()
	counted := int64(0)
	defer func() {
		if err != nil {
			_ = os.Remove(draft.Name())
			_ = f.locked(func() error { return f.grow(-counted) })
		}
	}()
	for size, step := int64(0), int64(draftStep); step == draftStep; {
		// Between files, the kernel copies or shares the blocks.
		if step, err = io.Copy(draft, io.LimitReader(content, draftStep)); err != nil {
			return err
		}
		size += step
		if err := f.locked(func() error { return f.grow(entryCost + cost(size) - counted) }); err != nil {
			return err
		}
		counted = entryCost + cost(size)
	}
	if err := errors.Join(setMode(draft, mode), setTimes(draft, modified, modified)); err != nil {
		return err
	}
	return f.rename(place{drafts, filepath.Base(draft.Name())}, at, 0)
}

// entries turns a directory's contents into those of an archive. Only a regular file has content.
func (f Files) entries(ctx context.Context, dir string, add func(header *tar.Header, content *os.File) error) error {
	return f.onFile(dir, true, func(found *os.File, _ string) error {
		return walk(found, func(e entry) (err error) {
			header := &tar.Header{Name: e.path, Mode: int64(e.attr.GetMode() & 0o777), ModTime: time.Unix(0, e.attr.GetModified())}
			var content *os.File
			switch {
			case ctx.Err() != nil:
				return context.Cause(ctx)
			case isKind(e.attr, unix.S_IFDIR):
				header.Typeflag, header.Name = tar.TypeDir, e.path+"/"
			case isKind(e.attr, unix.S_IFLNK):
				header.Typeflag = tar.TypeSymlink
				header.Linkname, err = readLink(e.dir, e.name)
			default:
				header.Typeflag = tar.TypeReg
				if content, err = e.open(unix.O_RDONLY | unix.O_NONBLOCK); err == nil {
					defer content.Close()
				}
			}
			if err != nil {
				return err
			}
			return add(header, content)
		})
	})
}

// Archive writes a tar of a directory's contents.
func (f Files) Archive(ctx context.Context, dir string, output io.Writer) error {
	archive := tar.NewWriter(output)
	err := f.entries(ctx, dir, func(header *tar.Header, content *os.File) error {
		if content != nil {
			info, err := content.Stat()
			if err != nil {
				return err
			}
			header.Size = info.Size()
		}
		return tarutil.Write(archive, header, content)
	})
	if errors.Is(err, tarutil.ErrShrank) {
		return errdefs.Conflict.Errorf("%w", err)
	} else if err != nil {
		return err
	}
	return archive.Close()
}

func (f Files) copyTo(ctx context.Context, clone Files) error {
	return f.entries(ctx, "/", func(header *tar.Header, content *os.File) error { return clone.addEntry("/", header, content) })
}

// Extract unpacks an uncompressed tar in a directory, which it makes if need be.
func (f Files) Extract(dir string, archive io.Reader) error {
	err := tarutil.Unpack(archive, func() error { return f.Mkdir(dir) }, func(header *tar.Header, content io.Reader) error {
		return f.addEntry(dir, header, content)
	})
	if errors.Is(err, tarutil.ErrMalformed) {
		return errdefs.Invalid.Errorf("%w", err)
	}
	return err
}

func (f Files) addEntry(dir string, header *tar.Header, content io.Reader) error {
	refused := func(why string) error {
		return errdefs.Invalid.Errorf("the archive's entry %.300q is refused: %s", header.Name, why)
	}
	climbs := func(name string) bool { return slices.Contains(strings.Split(name, "/"), "..") }
	if climbs(header.Name) || (header.Typeflag == tar.TypeLink && climbs(header.Linkname)) {
		return refused(`its path has ".." in it`)
	} else if path.Clean("/"+header.Name) == "/" || header.Typeflag == tar.TypeXGlobalHeader {
		return nil
	}
	name := dir + path.Clean("/"+header.Name)
	return f.onPlace(name, makeParents, func(at place) error {
		replacing := func(create func() error) error {
			err := create()
			if errors.Is(err, unix.EEXIST) {
				if err = f.unlink(at, 0); err == nil {
					err = create()
				}
			}
			return err
		}
		switch header.Typeflag {
		case tar.TypeReg, tar.TypeGNUSparse, tar.TypeCont:
			return f.publish(at, content, uint32(header.Mode), new(header.ModTime.UnixNano()))
		case tar.TypeDir:
			if err := f.mkdir(at, uint32(header.Mode)); !errors.Is(err, unix.EEXIST) {
				return err
			}
			return f.Mkdir(name)
		case tar.TypeSymlink:
			return replacing(func() error { return f.symlink(at, header.Linkname) })
		case tar.TypeLink:
			return f.onFile(dir+path.Clean("/"+header.Linkname), false, func(file *os.File, _ string) error {
				return replacing(func() error { return f.link(at, file) })
			})
		}
		return refused("a volume holds only files, directories and links")
	})
}
