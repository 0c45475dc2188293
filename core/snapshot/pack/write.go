package pack

import (
	"archive/tar"
	"context"
	"crypto/sha256"
	"encoding/hex"
	"encoding/json"
	"fmt"
	"io"

	"github.com/klauspost/compress/zstd"

	"github.com/forkd/forkd/core/base/fsutil"
	"github.com/forkd/forkd/core/layer"
)

// Write streams a pack to w, and checks all data against its hash on the way.
// After a failure, what w has received is not a valid pack.
func Write(ctx context.Context, w io.Writer, c Contents) error {
	h, err := describe(ctx, c)
	if err != nil {
		return err
	}
	encoded, err := json.Marshal(h)
	if err != nil {
		return err
	}
	// With no goroutines of its own, the encoder cannot touch w after a failure.
	encoder, err := zstd.NewWriter(w, zstd.WithEncoderLevel(zstd.SpeedFastest), zstd.WithEncoderConcurrency(1))
	if err != nil {
		return err
	}
	p := &packer{ctx: ctx, archive: tar.NewWriter(encoder)}
	if err := p.addBytes(headerName, encoded); err != nil {
		return err
	}
	if err := p.addContents(h, c); err != nil {
		return err
	}
	if err := p.archive.Close(); err != nil {
		return err
	}
	return encoder.Close()
}

type packer struct {
	ctx     context.Context
	archive *tar.Writer
}

func (p *packer) addContents(h *header, c Contents) error {
	if err := p.addBytes(manifestName, c.Manifest); err != nil {
		return err
	}
	if err := p.addFile(stateName, h.State, c.State); err != nil {
		return err
	}
	for i, l := range c.Layers {
		for _, part := range layer.Parts {
			encode := func(to io.Writer) error { return l.WritePart(p.ctx, to, part) }
			if err := p.add(partName(i, part), h.Layers[i][part].entry, l.Path(part), encode); err != nil {
				return err
			}
		}
	}
	for _, blob := range h.Blobs {
		if err := p.addFile(blobName(blob), blob, c.Blobs[blob.digest()]); err != nil {
			return err
		}
	}
	return nil
}

func (p *packer) begin(name string, size int64) error {
	// The GNU form holds any size in a single block.
	return p.archive.WriteHeader(&tar.Header{Typeflag: tar.TypeReg, Name: name, Size: size, Mode: 0o600, Format: tar.FormatGNU})
}

func (p *packer) addBytes(name string, data []byte) error {
	if err := p.begin(name, int64(len(data))); err != nil {
		return err
	}
	_, err := p.archive.Write(data)
	return err
}

func (p *packer) addFile(name string, declared entry, path string) error {
	return p.add(name, declared, path, func(to io.Writer) error { return fsutil.CopyFile(p.ctx, to, path) })
}

// add writes the entry that encode makes of the file at path.
func (p *packer) add(name string, declared entry, path string, encode func(io.Writer) error) error {
	if err := p.begin(name, declared.Size); err != nil {
		return err
	}
	hash := sha256.New()
	if err := encode(io.MultiWriter(p.archive, hash)); err != nil {
		return err
	}
	if hex.EncodeToString(hash.Sum(nil)) != declared.SHA256 {
		return fmt.Errorf("%s is damaged: its data no longer matches its SHA-256", path)
	}
	return nil
}
