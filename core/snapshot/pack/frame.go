package pack

import (
	"bufio"
	"bytes"
	"errors"
	"io"

	"github.com/klauspost/compress/zstd"

	"github.com/forkd/forkd/core/errdefs"
)

const (
	blockHeaderSize = 3
	checksumSize    = 4
	runLengthType   = 1
)

var (
	zstdMagic = []byte{0x28, 0xb5, 0x2f, 0xfd}

	errTruncated = errdefs.Invalid.Errorf("the pack is truncated")
	errTrailing  = errdefs.Invalid.Errorf("the pack has trailing data after its end")
)

// frameReader passes on exactly one zstd frame, by following its block headers.
// The decoder alone overlooks some trailing bytes, and does not tell a failure
// of the source from damage.
type frameReader struct {
	source *bufio.Reader
	// left counts the bytes up to the next block, or after the last to the frame's end.
	left     int
	checksum int
	lastSeen bool
	// failure is why the frame could not be read to its end.
	failure error
}

func openFrame(source io.Reader) (*frameReader, error) {
	f := &frameReader{source: bufio.NewReaderSize(source, 64<<10)}
	start, err := f.source.Peek(zstd.HeaderMaxSize)
	if err != nil && err != io.EOF {
		return nil, f.fail(err)
	}
	if len(start) == 0 || !bytes.HasPrefix(zstdMagic, start[:min(len(start), len(zstdMagic))]) {
		return nil, errdefs.Invalid.Errorf("this is not a pack: it is not compressed with zstd")
	}
	var prefix zstd.Header
	if err := prefix.Decode(start); err != nil {
		return nil, f.explain(err)
	}
	f.left = prefix.HeaderSize
	if prefix.HasCheckSum {
		f.checksum = checksumSize
	}
	return f, nil
}

func (f *frameReader) Read(p []byte) (int, error) {
	if f.left == 0 {
		if f.lastSeen {
			return 0, io.EOF
		}
		if err := f.enterBlock(); err != nil {
			return 0, f.fail(err)
		}
	}
	n, err := f.source.Read(p[:min(len(p), f.left)])
	f.left -= n
	// A source may give its last bytes and io.EOF together.
	if err != nil && (err != io.EOF || n == 0) {
		return n, f.fail(err)
	}
	return n, nil
}

func (f *frameReader) enterBlock() error {
	prefix, err := f.source.Peek(blockHeaderSize)
	if err != nil {
		return err
	}
	bits := int(prefix[0]) | int(prefix[1])<<8 | int(prefix[2])<<16
	size := bits >> 3
	if bits>>1&3 == runLengthType {
		size = 1
	}
	f.left, f.lastSeen = blockHeaderSize+size, bits&1 == 1
	if f.lastSeen {
		f.left += f.checksum
	}
	return nil
}

// expectEnd checks that the source ends with the frame.
func (f *frameReader) expectEnd() error {
	switch _, err := f.source.ReadByte(); err { //nolint:errorlint // Only a bare io.EOF is a clean end.
	case nil:
		return errTrailing
	case io.EOF:
		return nil
	default:
		return f.fail(err)
	}
}

func (f *frameReader) fail(err error) error {
	f.failure = errTruncated
	if err != io.EOF { //nolint:errorlint // Only a bare io.EOF is a clean end.
		f.failure = errdefs.ClassOf(err).Errorf("read the pack: %w", err)
	}
	return f.failure
}

// explain names the cause of an error from the decoder or the archive above it.
func (f *frameReader) explain(err error) error {
	switch {
	case f.failure != nil:
		return f.failure
	case errors.Is(err, io.EOF), errors.Is(err, io.ErrUnexpectedEOF):
		return errTruncated
	case errors.Is(err, zstd.ErrWindowSizeExceeded), errors.Is(err, zstd.ErrDecoderSizeExceeded):
		return overLimit("bytes of zstd window", maxWindow)
	}
	return errdefs.Invalid.Errorf("the pack is damaged or was altered: %w", err)
}
