package fsutil

import (
	"errors"
	"os"
	"path/filepath"
)

// Names lists a directory's entries in order. A missing directory has none.
func Names(dir string) ([]string, error) {
	entries, err := os.ReadDir(dir)
	if errors.Is(err, os.ErrNotExist) {
		return nil, nil
	}
	names := make([]string, len(entries))
	for i, entry := range entries {
		names[i] = entry.Name()
	}
	return names, err
}

// Exists reports whether there is anything at path.
func Exists(path string) bool {
	_, err := os.Lstat(path)
	return err == nil
}

// MoveInto moves a file or a directory into dir, which it makes if need be.
func MoveInto(path, dir string) error {
	if err := os.MkdirAll(dir, 0o700); err != nil {
		return err
	}
	return Commit(path, filepath.Join(dir, filepath.Base(path)))
}
