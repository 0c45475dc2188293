package pack

import (
	"archive/tar"
	"context"
	"crypto/sha256"
	"encoding/hex"
	"fmt"
	"io"

	"github.com/klauspost/compress/zstd"
)

// Write streams a pack to w, and checks all data against its hash on the way.
// After a failure, what w has received is not a valid pack.
func Write(ctx context.Context, w io.Writer, c Contents) error {
	items, err := describe(ctx, c)
	if err != nil {
		return err
	}
	// With no goroutines of its own, the encoder cannot touch w after a failure.
	encoder, err := zstd.NewWriter(w, zstd.WithEncoderLevel(zstd.SpeedFastest), zstd.WithEncoderConcurrency(1))
	if err != nil {
		return err
	}
	archive := tar.NewWriter(encoder)
	for _, it := range items {
		// The GNU form holds any size in a single block.
		if err := archive.WriteHeader(&tar.Header{Typeflag: tar.TypeReg, Name: it.name, Size: it.Size, Mode: 0o600, Format: tar.FormatGNU}); err != nil {
			return err
		}
		hash := sha256.New()
		if err := it.encode(io.MultiWriter(archive, hash)); err != nil {
			return err
		}
		if hex.EncodeToString(hash.Sum(nil)) != it.SHA256 {
			return fmt.Errorf("%s is damaged: its data no longer matches its SHA-256", it.path)
		}
	}
	if err := archive.Close(); err != nil {
		return err
	}
	return encoder.Close()
}
