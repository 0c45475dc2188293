package localfiles

import (
	"archive/tar"
	"errors"
	"fmt"
	"io"
	"io/fs"
	"os"
	"path/filepath"
	"time"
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
		header := &tar.Header{Name: filepath.ToSlash(name), Mode: int64(Mode(info)), ModTime: info.ModTime().Truncate(time.Second)}
		switch info.Mode().Type() {
		case 0:
			header.Typeflag, header.Size = tar.TypeReg, info.Size()
			return packFile(archive, header, file)
		case fs.ModeDir:
			header.Typeflag, header.Name = tar.TypeDir, header.Name+"/"
		case fs.ModeSymlink:
			target, err := os.Readlink(file)
			if err != nil {
				return err
			}
			header.Typeflag, header.Linkname = tar.TypeSymlink, filepath.ToSlash(target)
		default:
			skipped(name, "it is not a file, a directory or a symbolic link")
			return nil
		}
		return archive.WriteHeader(header)
	})
	if err != nil {
		return err
	}
	return archive.Close()
}

func packFile(archive *tar.Writer, header *tar.Header, name string) error {
	file, err := os.Open(name)
	if err != nil {
		return err
	}
	defer file.Close()
	if err := archive.WriteHeader(header); err != nil {
		return err
	}
	if _, err = io.CopyN(archive, file, header.Size); errors.Is(err, io.EOF) {
		return fmt.Errorf("%s shrank while it was being read", name)
	}
	return err
}
