package image

import (
	"context"
	"errors"
	"fmt"
	"os"
	"slices"

	"github.com/forkd/forkd/core/base/fsutil"
)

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
