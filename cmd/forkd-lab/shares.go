package main

import (
	"context"
	"fmt"
	"io/fs"
	"os"
	"os/exec"
	"path/filepath"
	"slices"
	"strings"
	"syscall"

	"github.com/forkd/forkd/core/image"
)

const (
	// maxShares keeps the disks' names to one letter.
	maxShares = 20
	// spareBytes is space to write in each share. It is sparse.
	spareBytes  = 32 << 30
	spareInodes = 200_000
)

// resolveShares returns absolute directories, none of which is inside another.
func resolveShares(given []string) ([]string, error) {
	var all []string
	for _, share := range given {
		path, err := filepath.Abs(share)
		if err != nil {
			return nil, err
		}
		if info, err := os.Stat(path); err != nil {
			return nil, fmt.Errorf("--share: %w", err)
		} else if !info.IsDir() || path == "/" {
			return nil, fmt.Errorf("--share: %s is not a directory below /", path)
		}
		all = append(all, path)
	}
	slices.Sort(all)
	var shares []string
	for _, path := range all {
		if !isShared(shares, path) {
			shares = append(shares, path)
		}
	}
	if len(shares) > maxShares {
		return nil, fmt.Errorf("--share: %d directories are given, and the limit is %d", len(shares), maxShares)
	}
	return shares, nil
}

func isShared(shares []string, path string) bool {
	return slices.ContainsFunc(shares, func(share string) bool { return path == share || strings.HasPrefix(path, share+"/") })
}

// packShare copies a directory into a new ext4 image: the lab's kernel has no 9p.
func packShare(ctx context.Context, dir, disk string) error {
	mkfs, err := image.FindFormatter()
	if err != nil {
		return err
	}
	bytes, inodes := int64(spareBytes), spareInodes
	err = filepath.WalkDir(dir+"/", func(_ string, entry fs.DirEntry, err error) error {
		if err != nil {
			return err
		}
		if info, err := entry.Info(); err == nil {
			bytes += info.Sys().(*syscall.Stat_t).Blocks * 512
		}
		inodes++
		return nil
	})
	if err != nil {
		return fmt.Errorf("--share: %w", err)
	}
	output, err := exec.CommandContext(ctx, mkfs, "-q", "-F", "-b", "4096", "-N", fmt.Sprint(inodes), "-O", "^has_journal,^resize_inode",
		"-E", "lazy_itable_init=1,nodiscard", "-d", dir+"/", disk, fmt.Sprintf("%dk", bytes>>10)).CombinedOutput()
	if err != nil {
		return fmt.Errorf("copying %s: %w: %s", dir, err, output)
	}
	return nil
}
