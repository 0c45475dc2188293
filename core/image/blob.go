package image

import (
	"context"
	"crypto/sha256"
	"encoding/hex"
	"errors"
	"fmt"
	"io"
	"io/fs"
	"os"
	"path/filepath"
	"slices"

	"golang.org/x/sys/unix"

	"github.com/forkd/forkd/core/base/fsutil"
	"github.com/forkd/forkd/core/errdefs"
)

// stagingPrefix starts the name of every unfinished file, fsutil's too.
const stagingPrefix = ".partial-"

// Import copies a host file into the store. Runs of zeros take no space.
func (s *Store) Import(ctx context.Context, path string) (Digest, error) {
	source, err := openRegular(path)
	if err != nil {
		return "", err
	}
	defer source.Close()
	return s.put(ctx, source)
}

// put stores all that source yields.
func (s *Store) put(ctx context.Context, source io.Reader) (Digest, error) {
	return s.create(func(file *os.File) (Digest, error) {
		hash := sha256.New()
		size, err := io.CopyBuffer(io.MultiWriter(hash, &fsutil.SparseWriter{File: file}), fsutil.Cancellable(ctx, source), make([]byte, 1<<20))
		return digestOf(hash.Sum(nil)), errors.Join(err, file.Truncate(size))
	})
}

// putWritten stores what write leaves in an empty file.
func (s *Store) putWritten(ctx context.Context, write func(*os.File) error) (Digest, error) {
	return s.create(func(file *os.File) (Digest, error) {
		if err := write(file); err != nil {
			return "", err
		}
		sum, err := fsutil.HashFile(ctx, file.Name())
		return Digest(digestPrefix + sum), err
	})
}

func (s *Store) create(fill func(*os.File) (Digest, error)) (Digest, error) {
	lock, err := s.lockForWriting()
	if err != nil {
		return "", err
	}
	defer lock.Close()
	file, err := os.CreateTemp(s.blobs, stagingPrefix+"*")
	if err != nil {
		return "", err
	}
	defer os.Remove(file.Name()) // unless it was renamed into place
	defer file.Close()
	digest, err := fill(file)
	if err != nil {
		return "", err
	}
	return digest, s.install(file.Name(), digest)
}

// Adopt moves a file into the store, durably. The caller has verified that d is
// its digest, and it is on the store's file system.
func (s *Store) Adopt(path string, d Digest) error {
	if err := d.Validate(); err != nil {
		return err
	}
	lock, err := s.lockForWriting()
	if err != nil {
		return err
	}
	defer lock.Close()
	return s.install(path, d)
}

// install makes the file at path the blob d. It needs the lock for writing.
func (s *Store) install(path string, d Digest) error {
	// Keeping the old file keeps the page cache that running guests share.
	if s.Has(d) {
		return os.Remove(path)
	}
	if err := os.Chmod(path, 0o444); err != nil {
		return err
	}
	return fsutil.Commit(path, s.Path(d))
}

// lockForWriting keeps Prune away until the result is closed.
func (s *Store) lockForWriting() (*os.File, error) {
	dir, err := os.Open(s.blobs)
	if err != nil {
		return nil, err
	}
	if err := unix.Flock(int(dir.Fd()), unix.LOCK_SH); err != nil {
		dir.Close()
		return nil, fmt.Errorf("lock %s: %w", s.blobs, err)
	}
	return dir, nil
}

func digestOf(sum []byte) Digest { return Digest(digestPrefix + hex.EncodeToString(sum)) }

// openRegular opens a file that a person named.
func openRegular(path string) (*os.File, error) {
	// Without O_NONBLOCK, opening a named pipe would wait for a writer.
	file, err := os.OpenFile(path, os.O_RDONLY|unix.O_NONBLOCK, 0)
	if err != nil {
		return nil, errdefs.Invalid.Errorf("cannot read %q: %w", path, errors.Unwrap(err))
	}
	if info, err := file.Stat(); err != nil || !info.Mode().IsRegular() {
		file.Close()
		return nil, errdefs.Invalid.Errorf("%q is not a regular file", path)
	}
	return file, nil
}

// removeStaged removes the unfinished files in a directory where nothing is writing.
func removeStaged(dir string) error {
	names, err := fs.Glob(os.DirFS(dir), stagingPrefix+"*")
	for _, name := range names {
		err = errors.Join(err, os.Remove(filepath.Join(dir, name)))
	}
	return err
}

// Stored lists the blobs.
func (s *Store) Stored() (blobs []Digest, err error) {
	names, err := fsutil.Names(s.blobs)
	for _, name := range names {
		blobs = append(blobs, Digest(digestPrefix+name))
	}
	return slices.DeleteFunc(blobs, func(d Digest) bool { return d.Validate() != nil }), err
}

// Verify reads a blob, and says so if it does not have its digest.
func (s *Store) Verify(ctx context.Context, d Digest) error {
	sum, err := fsutil.HashFile(ctx, s.Path(d))
	if errors.Is(err, os.ErrNotExist) {
		return fmt.Errorf("a kernel or an image is missing: %w", err)
	} else if err == nil && Digest(digestPrefix+sum) != d {
		return fmt.Errorf("the kernel or image %s does not have its hash", s.Path(d))
	}
	return err
}
