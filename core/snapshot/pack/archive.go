package pack

import (
	"archive/tar"
	"context"
	"crypto/sha256"
	"encoding/hex"
	"errors"
	"hash"
	"io"
	"path"
	"path/filepath"

	"github.com/klauspost/compress/zstd"

	"github.com/forkd/forkd/core/errdefs"
)

const (
	tarBlock = 512

	// The Rust forkd's manifest is looked for this far into a foreign archive.
	upstreamManifest      = "manifest.toml"
	upstreamSearchEntries = 64
	upstreamSearchBytes   = 16 << 30
)

// archive reads a pack's entries in turn. Every error that it returns has its class.
type archive struct {
	frame   *frameReader
	decoder *zstd.Decoder
	decoded *countingReader
	tar     *tar.Reader
	buffer  []byte
	seen    map[string]bool
	// hash covers what has been read of the current entry.
	hash hash.Hash
}

func openArchive(source io.Reader) (*archive, error) {
	frame, err := openFrame(source)
	if err != nil {
		return nil, err
	}
	// With no goroutines of its own, the decoder reads the source only when asked.
	decoder, err := zstd.NewReader(frame, zstd.WithDecoderConcurrency(1), zstd.WithDecoderLowmem(false),
		zstd.WithDecoderMaxWindow(maxWindow), zstd.WithDecoderMaxMemory(maxWindow))
	if err != nil {
		return nil, err
	}
	decoded := &countingReader{source: decoder}
	return &archive{
		frame: frame, decoder: decoder, decoded: decoded, tar: tar.NewReader(decoded),
		buffer: make([]byte, bufferSize), seen: map[string]bool{}, hash: sha256.New(),
	}, nil
}

// next returns nil after the last entry.
func (a *archive) next() (*tar.Header, error) {
	found, err := a.tar.Next()
	if err == nil || errors.Is(err, tar.ErrInsecurePath) {
		return found, nil
	}
	if err == io.EOF && a.frame.failure == nil {
		return nil, nil
	}
	first := a.decoded.count <= tarBlock && len(a.seen) == 0
	if first && (errors.Is(err, tar.ErrHeader) || a.decoded.ended) {
		return nil, errdefs.Invalid.Errorf("this is not a pack: it does not hold a tar archive")
	}
	return nil, a.frame.explain(err)
}

// readHeader reads the first entry.
func (a *archive) readHeader() (*header, error) {
	found, err := a.next()
	if err != nil {
		return nil, err
	}
	if found == nil || found.Name != headerName {
		return nil, a.identify(found)
	}
	if err := a.admit(found); err != nil {
		return nil, err
	}
	if found.Size > maxHeader {
		return nil, overLimit("bytes of header", maxHeader)
	}
	data := make([]byte, found.Size)
	if err := a.fill(data); err != nil {
		return nil, err
	}
	return parseHeader(data)
}

// identify says what an archive is that does not start as a pack does.
func (a *archive) identify(found *tar.Header) error {
	budget := int64(upstreamSearchBytes)
	for range upstreamSearchEntries {
		if found == nil || found.Size > budget {
			break
		}
		if path.Clean(found.Name) == upstreamManifest {
			return errdefs.Invalid.Errorf("this pack was made by the Rust forkd and holds its guest agent, " +
				"which this forkd cannot talk to: the snapshot must be rebuilt")
		}
		budget -= found.Size
		var err error
		if found, err = a.next(); err != nil {
			return err
		}
	}
	return errdefs.Invalid.Errorf("this is not a pack: its first entry is not %s", headerName)
}

// admit refuses what no pack may hold, wherever it stands.
func (a *archive) admit(found *tar.Header) error {
	refuse := func(why string) error { return errdefs.Invalid.Errorf("the pack's entry %.80q %s", found.Name, why) }
	switch {
	case !filepath.IsLocal(found.Name):
		return refuse("has a name that escapes its directory")
	case found.Typeflag == tar.TypeSymlink, found.Typeflag == tar.TypeLink:
		return refuse("is a link")
	// Extended records can make a sparse file, whose size costs the pack nothing.
	case found.Typeflag != tar.TypeReg, len(found.PAXRecords) > 0:
		return refuse("is not a plain file")
	case a.seen[found.Name]:
		return refuse("is repeated")
	}
	a.seen[found.Name] = true
	return nil
}

// entry lets consume read the next entry, which must be the one declared, and then verifies it.
func (a *archive) entry(name string, declared entry, consume func() error) error {
	found, err := a.next()
	if err != nil {
		return err
	}
	if found == nil {
		return errdefs.Invalid.Errorf("the pack is truncated: %s is missing", name)
	}
	if err := a.admit(found); err != nil {
		return err
	}
	if found.Name != name {
		return errdefs.Invalid.Errorf("the pack's entry %.80q is undeclared or out of order, or %s is missing before it", found.Name, name)
	}
	if found.Size != declared.Size {
		return errdefs.Invalid.Errorf("the pack's %s has %d bytes, and its header declares %d", name, found.Size, declared.Size)
	}
	a.hash.Reset()
	if err := consume(); err != nil {
		return err
	}
	if hex.EncodeToString(a.hash.Sum(nil)) != declared.SHA256 {
		return errdefs.Invalid.Errorf("the pack is damaged or was altered: %s does not match its SHA-256", name)
	}
	return nil
}

// fill reads the next len(p) bytes of the current entry.
func (a *archive) fill(p []byte) error {
	if _, err := io.ReadFull(a.tar, p); err != nil {
		return a.frame.explain(err)
	}
	a.hash.Write(p)
	return nil
}

// copy passes on the next size bytes of the current entry.
func (a *archive) copy(ctx context.Context, to io.Writer, size int64) error {
	for ; size > 0; size -= bufferSize {
		if err := ctx.Err(); err != nil {
			return err
		}
		chunk := a.buffer[:min(size, bufferSize)]
		if err := a.fill(chunk); err != nil {
			return err
		}
		if _, err := to.Write(chunk); err != nil {
			return err
		}
	}
	return nil
}

// expectEnd checks that the archive, the frame and the source all end here.
func (a *archive) expectEnd() error {
	// The tar reader does not insist on the two empty blocks that close an archive.
	end := (a.decoded.count+tarBlock-1)/tarBlock*tarBlock + 2*tarBlock
	found, err := a.next()
	if err != nil {
		return err
	}
	if found != nil {
		if err := a.admit(found); err != nil {
			return err
		}
		return errdefs.Invalid.Errorf("the pack's entry %.80q is undeclared", found.Name)
	}
	if a.decoded.count < end {
		return errTruncated
	}
	// Reading to the frame's end also verifies its checksum, which covers the header.
	if _, err := io.ReadFull(a.decoded, a.buffer[:1]); a.decoded.count > end {
		return errTrailing
	} else if !errors.Is(err, io.EOF) || a.frame.failure != nil {
		return a.frame.explain(err)
	}
	return a.frame.expectEnd()
}

type countingReader struct {
	source io.Reader
	count  int64
	ended  bool
}

func (r *countingReader) Read(p []byte) (int, error) {
	n, err := r.source.Read(p)
	r.count += int64(n)
	r.ended = err == io.EOF
	return n, err
}
