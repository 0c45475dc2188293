package fsutil

import (
	"io/fs"
	"path/filepath"
	"syscall"
)

// Allocated returns the bytes that a file, or all the files in a directory, take on disk. Holes and what vanishes meanwhile count for nothing.
func Allocated(path string) (bytes int64) {
	_ = filepath.Walk(path, func(_ string, info fs.FileInfo, err error) error {
		if err == nil && info.Mode().IsRegular() {
			bytes += info.Sys().(*syscall.Stat_t).Blocks * 512
		}
		return nil
	})
	return bytes
}

// FreeSpace returns the bytes that can still be written to a directory's file system.
func FreeSpace(dir string) (int64, error) {
	var stat syscall.Statfs_t
	if err := syscall.Statfs(dir, &stat); err != nil {
		return 0, &fs.PathError{Op: "statfs", Path: dir, Err: err}
	}
	return int64(stat.Bavail) * stat.Bsize, nil
}
