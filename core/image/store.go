// Package image makes and keeps what a guest boots from: the kernel, the
// initramfs, the root image and the empty private disk. It also installs
// Firecracker.
//
// Files are immutable blobs named by their SHA-256. Small records say which
// blobs a recipe produced. Neither holds a host path, so both can be copied or
// hard-linked into another data directory.
package image

import (
	"context"
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"regexp"
	"strings"

	"github.com/forkd/forkd/core/base/fsutil"
	"github.com/forkd/forkd/core/errdefs"
)

const digestPrefix = "sha256:"

var digestShape = regexp.MustCompile(`^sha256:[0-9a-f]{64}$`)

// Digest names a blob by its content: "sha256:" and 64 hexadecimal digits.
type Digest string

// Validate reports whether d is well formed.
func (d Digest) Validate() error {
	if !digestShape.MatchString(string(d)) {
		return errdefs.Invalid.Errorf("%.80q is not a digest: want sha256: and 64 hexadecimal digits", string(d))
	}
	return nil
}

// Options are the settings of a build.
type Options struct {
	// Progress receives short lines for a person to read. It may be nil.
	Progress func(line string)
	// DebianMirror is the URL of a Debian archive, whose security updates are
	// at the same URL plus "-security". Empty means Debian's own.
	DebianMirror string
	// Suite is the code name of an image's Debian release, or empty for the default.
	Suite string
	// Refresh builds a root image again though there is one, with the packages of today.
	Refresh bool
}

func (o Options) report(line string) {
	if o.Progress != nil {
		o.Progress(line)
	}
}

// Store holds the blobs and records of one data directory. Several goroutines and
// processes may use it at once.
type Store struct {
	// blobs is locked shared by writers, and exclusively to remove from it.
	blobs string
	// assets is locked exclusively for the length of a build.
	assets string
}

// Open returns the store in dataDir, creating its directories if need be.
func Open(dataDir string) (*Store, error) {
	dataDir, err := filepath.Abs(dataDir)
	if err != nil {
		return nil, err
	}
	s := &Store{blobs: filepath.Join(dataDir, "blobs"), assets: filepath.Join(dataDir, "assets")}
	if err := makeDirs(dataDir, s.blobs, s.assets); err != nil {
		return nil, err
	}
	return s, nil
}

func makeDirs(dataDir string, dirs ...string) error {
	if err := os.MkdirAll(dataDir, 0o700); err != nil {
		return fmt.Errorf("create the data directory: %w", err)
	}
	for _, dir := range dirs {
		if err := os.MkdirAll(dir, 0o755); err != nil {
			return fmt.Errorf("prepare the data directory: %w", err)
		}
	}
	return nil
}

// Path returns where the blob is kept, whether or not it is there. A malformed
// digest gives "", which no file operation accepts.
func (s *Store) Path(d Digest) string {
	if d.Validate() != nil {
		return ""
	}
	return filepath.Join(s.blobs, strings.TrimPrefix(string(d), digestPrefix))
}

// Has reports whether the blob is in the store.
func (s *Store) Has(d Digest) bool {
	_, err := os.Stat(s.Path(d))
	return err == nil
}

// ensure returns what find finds, after running build if that is nothing.
func ensure[T any](ctx context.Context, s *Store, opts Options, find func() (T, error), build func() error) (T, error) {
	var none T
	if found, err := find(); !errors.Is(err, errdefs.NotFound) {
		return found, err
	}
	lock, err := fsutil.TryLock(s.assets)
	if errors.Is(err, fsutil.ErrLocked) {
		opts.report("waiting for another build in this data directory")
		lock, err = fsutil.Lock(ctx, s.assets)
	}
	if err != nil {
		return none, err
	}
	defer lock.Close()
	if found, err := find(); !errors.Is(err, errdefs.NotFound) {
		return found, err
	}
	sweep := func() {
		if err := ifUnlocked(s.blobs, s.removeLeftovers); err != nil {
			opts.report("could not clear an interrupted build: " + err.Error())
		}
	}
	sweep()
	// Once more, for a killed run's mmdebstrap that was still going the first time.
	defer sweep()
	if err := build(); err != nil {
		return none, err
	}
	return find()
}
