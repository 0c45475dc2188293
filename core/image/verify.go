package image

import (
	"context"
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
	file, err := os.Open(s.Path(d))
	if err != nil {
		return fmt.Errorf("a kernel or an image is missing: %w", err)
	}
	defer release(file)
	found, err := hashFile(ctx, file)
	if err == nil && found != d {
		return fmt.Errorf("the kernel or image %s does not have its hash", file.Name())
	}
	return err
}
