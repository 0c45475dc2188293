// Package layer is the format of a snapshot's data, the same under every backend.
//
// A layer is a directory with two sparse files of the guest's full sizes, memory
// and disk, and a list of the extents that it holds of each. Outside them the
// layer beneath applies, and zeros beneath the base. The list is explicit
// because copies make and fill holes. A layer's data never changes.
package layer

import (
	"context"
	"crypto/sha256"
	"encoding/binary"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"os"
	"path/filepath"

	"github.com/forkd/forkd/core/base/fsutil"
	"github.com/forkd/forkd/core/errdefs"
)

// Format is the newest version of the layer format.
const Format = 1

// Part is one of a layer's two files, by its name.
type Part string

// The parts.
const (
	Memory Part = "memory"
	Disk   Part = "disk"
)

// Parts lists both.
var Parts = []Part{Memory, Disk}

// IndexFile is the name of the file that describes a layer.
const IndexFile = "layer.json"

// Content describes one part.
type Content struct {
	Size int64 `json:"size"`
	// SHA256 covers each extent in turn: offset and length as little-endian uint64, then
	// its bytes. It is empty until the layer has been persisted.
	SHA256 string `json:"sha256,omitempty"`
	// Extents are sorted and do not overlap.
	Extents []Extent `json:"extents"`
}

// Layer is an open layer directory.
type Layer struct {
	Dir    string           `json:"-"`
	Format int              `json:"format"`
	Parts  map[Part]Content `json:"parts"`
}

// Path returns the file of a part.
func (l *Layer) Path(part Part) string { return filepath.Join(l.Dir, string(part)) }

// Bytes is how much it holds of both parts.
func (l *Layer) Bytes() int64 { return Total(l.Parts[Memory].Extents) + Total(l.Parts[Disk].Extents) }

// StandsAlone reports whether a part's file reads as zeros outside its extents,
// so that it can be used as it is where the layer is a chain's only one.
func (l *Layer) StandsAlone(part Part) bool {
	data, err := FileExtents(l.Path(part))
	return err == nil && len(Subtract(data, l.Parts[part].Extents)) == 0
}

// Finish makes a layer of a directory that holds the two files. It neither reads nor syncs them.
func Finish(dir string, memory, disk []Extent) (*Layer, error) {
	l := &Layer{Dir: dir, Format: Format, Parts: map[Part]Content{}}
	for part, extents := range map[Part][]Extent{Memory: memory, Disk: disk} {
		info, err := os.Stat(l.Path(part))
		if err != nil {
			return nil, err
		}
		l.Parts[part] = Content{Size: info.Size(), Extents: extents}
		if err := l.Parts[part].check(); err != nil {
			return nil, fmt.Errorf("%s: %w", l.Path(part), err)
		}
	}
	return l, l.writeIndex()
}

// Declare is Finish for a layer that was persisted elsewhere. The caller answers for its files' data.
func Declare(dir string, parts map[Part]Content) (*Layer, error) {
	if err := (&Layer{Dir: dir, Format: Format, Parts: parts}).writeIndex(); err != nil {
		return nil, err
	}
	return Open(dir)
}

func (l *Layer) writeIndex() error {
	index, err := json.Marshal(l)
	if err != nil {
		return err
	}
	return fsutil.WriteFile(filepath.Join(l.Dir, IndexFile), index, 0o600)
}

// Persisted reports whether the layer is durable. Its hashes are the mark of that.
func (l *Layer) Persisted() bool { return l.Parts[Memory].SHA256 != "" && l.Parts[Disk].SHA256 != "" }

// Persist syncs the layer's data, and returns the layer with its hashes recorded.
func (l *Layer) Persist() (*Layer, error) {
	if l.Persisted() {
		return l, nil
	}
	persisted := &Layer{Dir: l.Dir, Format: l.Format, Parts: map[Part]Content{}}
	for _, part := range Parts {
		synced := make(chan error, 1)
		go func() { synced <- fsutil.Sync(l.Path(part)) }()
		hash, err := l.Hash(part)
		if err := errors.Join(err, <-synced); err != nil {
			return nil, err
		}
		persisted.Parts[part] = Content{Size: l.Parts[part].Size, Extents: l.Parts[part].Extents, SHA256: hash}
	}
	return persisted, persisted.writeIndex()
}

// Hash reads a part, and returns what its SHA256 should be.
func (l *Layer) Hash(part Part) (string, error) {
	hash := sha256.New()
	err := l.WritePart(context.Background(), hash, part)
	return fmt.Sprintf("%x", hash.Sum(nil)), err
}

// WritePart writes the bytes that a part's SHA256 covers.
func (l *Layer) WritePart(ctx context.Context, w io.Writer, part Part) error {
	file, err := os.Open(l.Path(part))
	if err != nil {
		return err
	}
	defer file.Close()
	buffer := make([]byte, min(1<<20, pageSize+Total(l.Parts[part].Extents)))
	for _, extent := range l.Parts[part].Extents {
		if err := binary.Write(w, binary.LittleEndian, extent); err != nil {
			return err
		}
		if n, err := io.CopyBuffer(w, fsutil.Cancellable(ctx, io.NewSectionReader(file, extent.Offset, extent.Length)), buffer); err != nil {
			return err
		} else if n < extent.Length {
			return fmt.Errorf("%s is damaged: it ends before byte %d", file.Name(), extent.End())
		}
	}
	return nil
}

func (c Content) check() error {
	if c.Size <= 0 {
		return errors.New("it has no size")
	}
	var end int64
	for _, extent := range c.Extents {
		if extent.Offset < end || extent.Length <= 0 || extent.Length > c.Size-extent.Offset {
			return fmt.Errorf("the extent of %d bytes at %d is out of order or out of range", extent.Length, extent.Offset)
		}
		end = extent.End()
	}
	return nil
}

// Open reads and checks a layer's index. It does not read the data.
func Open(dir string) (*Layer, error) {
	l := &Layer{Dir: dir}
	name := filepath.Base(dir)
	err := fsutil.ReadJSON(filepath.Join(dir, IndexFile), l)
	if errors.Is(err, os.ErrNotExist) {
		return nil, errdefs.NotFound.Errorf("layer %s not found", name)
	} else if err != nil && l.Format <= Format {
		return nil, err
	}
	if err := fsutil.CheckFormat("layer "+name, l.Format, Format); err != nil {
		return nil, err
	}
	for _, part := range Parts {
		info, err := os.Stat(l.Path(part))
		if err == nil && info.Size() != l.Parts[part].Size {
			err = fmt.Errorf("its file has %d bytes, not %d", info.Size(), l.Parts[part].Size)
		}
		if err := errors.Join(err, l.Parts[part].check()); err != nil {
			return nil, fmt.Errorf("the %s of layer %s is damaged: %w", part, name, err)
		}
	}
	return l, nil
}
