package localfiles

import (
	"archive/tar"
	"cmp"
	"crypto/rand"
	"errors"
	"fmt"
	"io"
	"io/fs"
	"os"
	"path"
	"path/filepath"
	"strings"
	"time"

	"github.com/forkd/forkd/core/base/tarutil"
)

// Skipped is told of each entry that is left out, and why.
type Skipped func(name, reason string)

// StoreFile writes the file name in dir, which gets nothing unless all of content comes.
func StoreFile(dir, name string, mode fs.FileMode, content io.Reader) error {
	root, err := openRoot(dir)
	if err != nil {
		return err
	}
	defer root.Close()
	if err := checkName(name, onWindows); err != nil {
		return err
	}
	return explain(root, name, storeFile(root, name, mode, time.Time{}, content))
}

// StoreDir unpacks a tar from forkd's agent in the directory name of dir, or in dir itself if name is empty.
func StoreDir(dir, name string, archive io.Reader, skipped Skipped) error {
	root, err := openRoot(dir)
	if err != nil {
		return err
	}
	defer root.Close()
	if name != "" {
		if err := checkName(name, onWindows); err != nil {
			return err
		}
		if err := storeDir(root, name, fs.ModePerm); err != nil {
			return explain(root, name, err)
		}
		if root, err = root.OpenRoot(name); err != nil {
			return err
		}
		defer root.Close()
	}
	// directory is the last that was made or checked, as were its parents. So no link is on the way to an entry.
	directory := "."
	return tarutil.Unpack(archive, func() error { return nil }, func(header *tar.Header, content io.Reader) error {
		name := strings.TrimSuffix(header.Name, "/")
		for part := range strings.SplitSeq(name, "/") {
			if err := checkName(part, onWindows); err != nil {
				return fmt.Errorf("the sandbox sent %.300q, which is refused: %w", header.Name, err)
			}
		}
		if parent := path.Dir(name); parent != "." && !strings.HasPrefix(directory+"/", parent+"/") {
			return fmt.Errorf("the sandbox sent %.300q, but not the directory that it is in", header.Name)
		}
		if header.Typeflag == tar.TypeDir {
			directory = name
		}
		return explain(root, name, storeEntry(root, name, header, content, skipped))
	})
}

func openRoot(dir string) (*os.Root, error) {
	if err := os.MkdirAll(dir, fs.ModePerm); err != nil {
		return nil, err
	}
	return os.OpenRoot(dir)
}

func storeEntry(root *os.Root, name string, header *tar.Header, content io.Reader, skipped Skipped) error {
	mode := fs.FileMode(header.Mode).Perm()
	switch {
	case header.Typeflag == tar.TypeDir:
		return storeDir(root, name, mode)
	case header.Typeflag == tar.TypeReg:
		return storeFile(root, name, mode, header.ModTime, content)
	case header.Typeflag != tar.TypeSymlink:
		skipped(name, tarutil.ErrSpecial.Error())
	case !staysInside(name, header.Linkname, onWindows):
		skipped(name, fmt.Sprintf("it is a link to %.300s, outside the directory", header.Linkname))
	default:
		err := replace(root, name, func(draft string) error { return root.Symlink(filepath.FromSlash(header.Linkname), draft) })
		if err == nil || !onWindows {
			return err
		}
		skipped(name, "Windows does not let this user make symbolic links")
	}
	return nil
}

// storeDir keeps a directory open to its owner, who will want to fill and remove it.
func storeDir(root *os.Root, name string, mode fs.FileMode) error {
	err := root.Mkdir(name, mode|0o700)
	if errors.Is(err, fs.ErrExist) {
		if info, err := root.Lstat(name); err != nil || info.Mode().Type() == fs.ModeDir {
			return err
		}
		return errors.New("it exists, and is not a directory")
	}
	return err
}

func storeFile(root *os.Root, name string, mode fs.FileMode, modified time.Time, content io.Reader) error {
	return replace(root, name, func(draft string) error {
		file, err := root.OpenFile(draft, os.O_WRONLY|os.O_CREATE|os.O_EXCL, mode)
		if err != nil {
			return err
		}
		_, err = io.Copy(file, content)
		if err = cmp.Or(err, file.Close()); err != nil || modified.IsZero() {
			return err
		}
		return root.Chtimes(draft, modified, modified)
	})
}

// replace gives name to what create has made under another. A link there is replaced, not followed.
func replace(root *os.Root, name string, create func(draft string) error) error {
	if info, err := root.Lstat(name); err == nil && info.IsDir() {
		return errors.New("it is a directory")
	}
	draft := path.Join(path.Dir(name), ".partial-"+rand.Text())
	err := create(draft)
	if err == nil {
		err = root.Rename(draft, name)
	}
	if err != nil {
		_ = root.Remove(draft)
	}
	return err
}

// explain names the file that was wanted, and not its draft.
func explain(root *os.Root, name string, err error) error {
	if err == nil {
		return nil
	}
	if failure, ok := errors.AsType[*fs.PathError](err); ok {
		err = failure.Err
	}
	return fmt.Errorf("cannot write %s: %w", filepath.Join(root.Name(), name), err)
}
