package image

import (
	"bytes"
	"context"
	"errors"
	"fmt"
	"os"
	"os/exec"
	"path/filepath"

	"github.com/forkd/forkd/core/errdefs"
)

const (
	minDiskMiB = 16
	// maxDiskMiB is what 32-bit block numbers reach.
	maxDiskMiB = 16<<20 - 1

	// "none" drops the host's defaults. Room to grow (resize_inode) is left out
	// because it would be most of what is allocated; the guest's kernel can grow
	// the file system without it, though not with sparse_super2.
	diskFeatures = "none,has_journal,ext_attr,dir_index,filetype,extent,flex_bg,sparse_super," +
		"large_file,huge_file,dir_nlink,extra_isize,metadata_csum"
	// After a discard, mkfs knows that the file reads as zeros, and marks the
	// inode tables as zeroed without writing them.
	diskLayout = "discard,lazy_itable_init=1,lazy_journal_init=1,packed_meta_blocks=1,root_owner=0:0"
)

// FormatDisk makes path an empty, journalled ext4 disk of which almost nothing
// is allocated, so that copying it is cheap. The file must be absent or empty.
func FormatDisk(ctx context.Context, path string, sizeMiB int64) error {
	if sizeMiB < minDiskMiB || sizeMiB > maxDiskMiB {
		return errdefs.Invalid.Errorf("a disk of %d MiB is out of range: want %d to %d", sizeMiB, minDiskMiB, maxDiskMiB)
	}
	mkfs, err := FindFormatter()
	if err != nil {
		return err
	}
	if path, err = filepath.Abs(path); err != nil {
		return err
	}
	if info, err := os.Lstat(path); err == nil && (!info.Mode().IsRegular() || info.Size() > 0) {
		return errdefs.Conflict.Errorf("cannot make a disk at %s: it exists and is not an empty file", path)
	}
	if err := os.WriteFile(path, nil, 0o600); err != nil {
		return err
	}
	if err := format(ctx, mkfs, path, sizeMiB); err != nil {
		return errors.Join(err, os.Remove(path))
	}
	return nil
}

func format(ctx context.Context, mkfs, path string, sizeMiB int64) error {
	if err := os.Truncate(path, sizeMiB<<20); err != nil {
		return err
	}
	// The journal becomes allocated as it is used, and is then copied with the disk.
	journalMiB := min(max(sizeMiB/64, 4), 32)
	cmd := exec.CommandContext(ctx, mkfs, "-q", "-F", "-T", "default",
		"-b", "4096", "-I", "256", "-i", "16384", "-m", "0", "-G", "4096",
		"-O", diskFeatures, "-E", diskLayout, "-J", fmt.Sprintf("size=%d", journalMiB), path)
	// With no such file, mkfs uses its built-in profile and not the host's.
	cmd.Env = toolEnvironment("MKE2FS_CONFIG=/nonexistent")
	output, err := cmd.CombinedOutput()
	if ctx.Err() != nil {
		return ctx.Err()
	}
	if err == nil {
		return nil
	}
	class := errdefs.Internal
	if bytes.Contains(output, []byte("No space left")) {
		class = errdefs.DiskFull
	}
	return class.Errorf("mkfs.ext4 %s: %w: %s", path, err, bytes.TrimSpace(output))
}
