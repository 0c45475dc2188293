package layer

import (
	"bytes"
	"errors"
	"os"

	"golang.org/x/sys/unix"
)

const pageSize = 4096

// Extents returns the ranges that the pieces cover.
func Extents(pieces []Piece) []Extent {
	var extents []Extent
	for _, piece := range pieces {
		extents = Append(extents, piece.Extent)
	}
	return extents
}

// Union returns what either list covers. Both are sorted.
func Union(a, b []Extent) []Extent { return Extents(overlay(asPieces(a, ""), asPieces(b, ""))) }

// Widen returns the whole units that sorted extents touch.
func Widen(extents []Extent, unit int64) (wide []Extent) {
	var reached int64
	for _, extent := range extents {
		if from, to := max(extent.Offset/unit*unit, reached), (extent.End()+unit-1)/unit*unit; from < to {
			wide, reached = Append(wide, Extent{from, to - from}), to
		}
	}
	return wide
}

// DropUnchanged returns the pages among a file's extents that differ from what
// lies beneath, and frees the others' space unless that is little.
func DropUnchanged(path string, extents []Extent, beneath []Piece) (changed []Extent, err error) {
	file, err := os.Open(path)
	if err != nil {
		return nil, err
	}
	defer file.Close()
	old, err := NewReader(beneath)
	if err != nil {
		return nil, err
	}
	defer old.Close()

	const chunk = 32 * pageSize
	ours, theirs := make([]byte, chunk), make([]byte, chunk)
	for _, extent := range extents {
		for offset := extent.Offset; offset < extent.End(); offset += chunk {
			size := min(chunk, extent.End()-offset)
			_, oursErr := file.ReadAt(ours[:size], offset)
			_, theirsErr := old.ReadAt(theirs[:size], offset)
			if err := errors.Join(oursErr, theirsErr); err != nil {
				return nil, err
			}
			for at := int64(0); at < size; at += pageSize {
				if end := min(at+pageSize, size); !bytes.Equal(ours[at:end], theirs[at:end]) {
					changed = Append(changed, Extent{offset + at, end - at})
				}
			}
		}
	}
	// A hole in data that was just written costs a write to the disk, which a little space is not worth.
	if Total(extents)-Total(changed) <= min(Total(changed)/4, 1<<20) {
		return changed, nil
	}
	return changed, Drop(path, Subtract(extents, changed))
}

// Drop frees the space of a file's extents.
func Drop(path string, extents []Extent) error {
	file, err := os.OpenFile(path, os.O_RDWR, 0)
	if err != nil {
		return err
	}
	for _, extent := range extents {
		_ = Punch(file, extent) // where holes cannot be made, the space is wasted and nothing more
	}
	return file.Close()
}

// Punch makes a range of a file a hole.
func Punch(file *os.File, extent Extent) error {
	return unix.Fallocate(int(file.Fd()), unix.FALLOC_FL_PUNCH_HOLE|unix.FALLOC_FL_KEEP_SIZE, extent.Offset, extent.Length)
}

// Merge writes the chain as one layer in the directory dir, which hides what the chain hid.
func (c Chain) Merge(dir string) (*Layer, error) {
	for _, part := range Parts {
		if err := c.Flatten(part, (&Layer{Dir: dir}).Path(part)); err != nil {
			return nil, err
		}
	}
	return Finish(dir, Extents(c.Pieces(Memory)), Extents(c.Pieces(Disk)))
}

// HasExactHoles reports whether files in dir tell written pages from holes one
// by one. Where they do not, a sparse file cannot say what was written to it.
func HasExactHoles(dir string) bool {
	file, err := os.CreateTemp(dir, ".holes-")
	if err != nil {
		return false
	}
	defer os.Remove(file.Name())
	defer file.Close()
	// Zeros, which a compressing file system would turn into a hole.
	written := Extent{pageSize, pageSize}
	sizeErr := file.Truncate(4 << 20)
	_, writeErr := file.WriteAt(make([]byte, written.Length), written.Offset)
	if errors.Join(sizeErr, writeErr, file.Sync()) != nil {
		return false
	}
	extents, err := DataExtents(file)
	return err == nil && len(extents) == 1 && extents[0] == written
}
