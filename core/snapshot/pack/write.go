package pack

import (
	"archive/tar"
	"context"
	"crypto/sha256"
	"encoding/hex"
	"fmt"
	"io"
	"os"

	"github.com/klauspost/compress/zstd"

	"github.com/forkd/forkd/core/errdefs"
	"github.com/forkd/forkd/core/layer"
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

// pageCounter adds up the whole pages that rising extents touch, each page once.
type pageCounter struct{ bytes, end int64 }

func (c *pageCounter) add(extent layer.Extent) {
	start := max(c.end, extent.Offset/pageSize*pageSize)
	c.end = (extent.End() + pageSize - 1) / pageSize * pageSize
	c.bytes += c.end - start
}

// boundedFile is written in rising order. It holds an entry to the space that it declared, which is what was found free.
type boundedFile struct {
	file  *os.File
	name  string
	space int64
	used  pageCounter
}

func (f *boundedFile) WriteAt(data []byte, offset int64) (int, error) {
	f.used.add(layer.Extent{Offset: offset, Length: int64(len(data))})
	if f.used.bytes > f.space {
		return 0, errdefs.Invalid.Errorf("the pack's %s takes more space than the %d bytes that its header declares", f.name, f.space)
	}
	return f.file.WriteAt(data, offset)
}
