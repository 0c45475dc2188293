package image

import (
	"bytes"
	"compress/gzip"
	"errors"
	"fmt"
	"io"

	"github.com/klauspost/compress/zstd"
	"github.com/mikelolasagasti/xz"
	"github.com/pierrec/lz4/v4"
)

const (
	gzipMagic      = "\x1f\x8b"
	zstdMagic      = "\x28\xb5\x2f\xfd"
	xzMagic        = "\xfd7zXZ\x00"
	lz4LegacyMagic = "\x02\x21\x4c\x18"

	// maxWindow is the largest that the kernel's build scripts use.
	maxWindow = 128 << 20
)

// decompress unpacks data in any format that kernels and modules come in.
func decompress(data []byte, limit int64) ([]byte, error) {
	var unpacked io.Reader
	var err error
	switch packed := bytes.NewReader(data); {
	case bytes.HasPrefix(data, []byte(gzipMagic)):
		unpacked, err = gzip.NewReader(packed)
	case bytes.HasPrefix(data, []byte(xzMagic)):
		// This decoder has the x86 branch filter, which xz kernels use.
		unpacked, err = xz.NewReader(packed, maxWindow)
	case bytes.HasPrefix(data, []byte(lz4LegacyMagic)):
		unpacked = lz4.NewReader(packed)
	case bytes.HasPrefix(data, []byte(zstdMagic)):
		// Without concurrency the decoder starts nothing that needs closing.
		unpacked, err = zstd.NewReader(packed, zstd.WithDecoderConcurrency(1), zstd.WithDecoderMaxWindow(maxWindow))
	default:
		err = errors.New("it is not compressed with zstd, LZ4, xz or gzip")
	}
	if err != nil {
		return nil, err
	}
	return readAtMost(unpacked, limit)
}

func readAtMost(source io.Reader, limit int64) ([]byte, error) {
	data, err := io.ReadAll(io.LimitReader(source, limit+1))
	if err == nil && int64(len(data)) > limit {
		return nil, fmt.Errorf("it is larger than %d bytes", limit)
	}
	return data, err
}
