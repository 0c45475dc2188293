package fsutil

import (
	"io/fs"
	"os"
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

// RemovePromptly removes a directory of files, and does not wait for the blocks of large ones to be freed.
// A file that is open loses only its name, and the file system frees it at its close, or after a crash.
func RemovePromptly(dir string) error {
	const large = 128 << 20
	names, _ := Names(dir)
	for _, name := range names {
		if path := filepath.Join(dir, name); Allocated(path) >= large {
			if file, err := os.Open(path); err == nil {
				defer func() { go file.Close() }()
			}
		}
	}
	return os.RemoveAll(dir)
}

// Usage is what du reports of a directory: a file with several names counts once, and other file systems are left out.
func Usage(dir string) (bytes int64) {
	var root syscall.Stat_t
	if syscall.Stat(dir, &root) != nil {
		return 0
	}
	seen := map[uint64]bool{}
	_ = filepath.Walk(dir+"/", func(_ string, info fs.FileInfo, err error) error {
		if err != nil {
			return nil //nolint:nilerr // what has gone meanwhile takes nothing
		}
		stat := info.Sys().(*syscall.Stat_t)
		if stat.Dev != root.Dev && info.IsDir() {
			return filepath.SkipDir
		} else if stat.Dev == root.Dev && !seen[stat.Ino] {
			bytes += stat.Blocks * 512
		}
		if stat.Nlink > 1 {
			seen[stat.Ino] = true
		}
		return nil
	})
	return bytes
}

// IsNearlyFull reports whether a directory's file system has less left than both a twentieth of its size and 10 GiB.
func IsNearlyFull(dir string) bool {
	var stat syscall.Statfs_t
	return syscall.Statfs(dir, &stat) == nil && stat.Bavail < stat.Blocks/20 && int64(stat.Bavail)*stat.Bsize < 10<<30
}
