package oci

import (
	"archive/tar"
	"bufio"
	"bytes"
	"crypto/sha256"
	"errors"
	"fmt"
	"io"
	"path"
	"strings"

	"github.com/klauspost/compress/gzip"
	"github.com/klauspost/compress/zstd"

	"github.com/forkd/forkd/core/base/tarutil"
	"github.com/forkd/forkd/core/errdefs"
)

const maxWindow = 128 << 20

// ErrTooLarge is wrapped by the error for a layer that unpacks to more than its limit.
var ErrTooLarge = errors.New("it unpacks to more than the limit")

// Decompress undoes gzip or zstd, if the stream has either.
func Decompress(stream io.Reader) (io.Reader, error) {
	buffered := bufio.NewReaderSize(stream, 64<<10)
	magic, err := buffered.Peek(4)
	switch {
	case err != nil && !errors.Is(err, io.EOF):
		return nil, err
	case bytes.HasPrefix(magic, []byte("\x1f\x8b\x08")):
		return gzip.NewReader(buffered)
	case bytes.Equal(magic, []byte("\x28\xb5\x2f\xfd")):
		// Without concurrency the decoder starts nothing that needs closing.
		return zstd.NewReader(buffered, zstd.WithDecoderConcurrency(1), zstd.WithDecoderMaxWindow(maxWindow))
	}
	return buffered, nil
}

// WriteTar writes a layer of at most limit bytes as a plain tar.
// The digest is known last, so what was written is good only if it returns nil.
func (l Layer) WriteTar(w io.Writer, limit int64) error {
	stored, err := l.open()
	if err != nil {
		return err
	}
	defer stored.Close()
	plain, err := Decompress(stored)
	if err != nil {
		return damaged(err)
	}
	hash, bounded := sha256.New(), &io.LimitedReader{R: plain, N: limit + 1}
	source := io.TeeReader(bounded, hash)
	left := limit
	err = Rewrite(w, source, func(header *tar.Header) error {
		// A sparse entry is larger than its part of the stream.
		if left -= header.Size; left < 0 {
			return errdefs.TooLarge.Errorf("%w", ErrTooLarge)
		}
		return nil
	})
	if err == nil {
		_, err = io.Copy(io.Discard, source)
	}
	switch found := fmt.Sprintf("sha256:%x", hash.Sum(nil)); {
	case bounded.N == 0:
		return errdefs.TooLarge.Errorf("%w", ErrTooLarge)
	case err != nil:
		return damaged(err)
	case found != l.DiffID:
		return errdefs.Invalid.Errorf("it is damaged: its digest is %s, and the image says %s", found, l.DiffID)
	}
	return nil
}

func damaged(err error) error {
	if errors.As(err, new(errdefs.Class)) {
		return err
	}
	return errdefs.Invalid.Errorf("it is damaged: %w", err)
}

// Rewrite copies a tar, and lets edit change each entry. It makes their names
// relative, and refuses one that leads out of the archive's root.
func Rewrite(w io.Writer, source io.Reader, edit func(*tar.Header) error) error {
	out := tar.NewWriter(w)
	err := tarutil.Each(source, func(header *tar.Header, content io.Reader) (err error) {
		switch header.Typeflag {
		case tar.TypeXGlobalHeader:
			return nil
		case tar.TypeGNUSparse:
			header.Typeflag = tar.TypeReg
		case tar.TypeLink:
			if header.Linkname, err = inside(header.Linkname); err != nil {
				return err
			}
		}
		if header.Name, err = inside(header.Name); err != nil {
			return err
		}
		header.Format = tar.FormatUnknown // whichever can hold it
		if err := edit(header); err != nil {
			return err
		}
		if err := out.WriteHeader(header); err != nil {
			return err
		}
		_, err = io.Copy(out, content)
		return err
	})
	if err != nil {
		return err
	}
	return out.Close()
}

func inside(name string) (string, error) {
	clean := path.Clean(strings.TrimLeft(name, "/"))
	if clean == ".." || strings.HasPrefix(clean, "../") {
		return "", errdefs.Invalid.Errorf("the entry %.200q leads out of its root", name)
	}
	return clean, nil
}
