package localfiles

import (
	"archive/tar"
	"errors"
	"io"
	"io/fs"
	"os"
	"path/filepath"

	"github.com/forkd/forkd/core/base/tarutil"
)

// Mode returns the permissions that a file should have in a guest. Windows has none to pass on.
func Mode(info fs.FileInfo) fs.FileMode {
	switch {
	case !onWindows:
		return info.Mode().Perm()
	case info.IsDir():
		return 0o755
	}
	return 0o644
}

// Pack writes a tar of a directory's contents, with links as links.
func Pack(dir string, output io.Writer, skipped Skipped) error {
	dir, err := filepath.EvalSymlinks(dir)
	if err != nil {
		return err
	}
	root, err := os.OpenRoot(dir)
	if err != nil {
		return err
	}
	defer root.Close()
	archive := tar.NewWriter(output)
	err = filepath.WalkDir(dir, func(file string, entry fs.DirEntry, err error) error {
		if err != nil || file == dir {
			return err
		}
		name, relErr := filepath.Rel(dir, file)
		info, err := entry.Info()
		if err := errors.Join(relErr, err); err != nil {
			return err
		}
		header := &tar.Header{Name: filepath.ToSlash(name), Mode: int64(Mode(info)), ModTime: info.ModTime()}
		if err := tarutil.Add(archive, header, root, name, info); errors.Is(err, tarutil.ErrSpecial) {
			skipped(name, err.Error())
		} else if !errors.Is(err, tarutil.ErrGrew) {
			return err
		}
		return nil
	})
	if err != nil {
		return err
	}
	return archive.Close()
}
