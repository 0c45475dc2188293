package layer

import (
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"os"

	"golang.org/x/sys/unix"
)

// Extent is a range of bytes.
type Extent struct {
	Offset, Length int64
}

// End is the offset just past the extent.
func (e Extent) End() int64 { return e.Offset + e.Length }

// MarshalJSON writes [offset, length]: a layer can have very many.
func (e Extent) MarshalJSON() ([]byte, error) {
	return fmt.Appendf(nil, "[%d,%d]", e.Offset, e.Length), nil
}

// UnmarshalJSON is the reverse of MarshalJSON.
func (e *Extent) UnmarshalJSON(data []byte) error {
	var pair []int64
	if err := json.Unmarshal(data, &pair); err != nil {
		return err
	}
	if len(pair) != 2 {
		return fmt.Errorf("an extent is [offset, length], not %.40s", data)
	}
	e.Offset, e.Length = pair[0], pair[1]
	return nil
}

// Append adds an extent that lies after all the others, and joins it to the last if they touch.
func Append(extents []Extent, next Extent) []Extent {
	if last := len(extents) - 1; last >= 0 && extents[last].End() == next.Offset {
		extents[last].Length += next.Length
		return extents
	}
	return append(extents, next)
}

// Subtract returns the parts of from that removed does not cover. Both are sorted.
func Subtract(from, removed []Extent) []Extent {
	var left []Extent
	for _, piece := range overlay(asPieces(from, "from"), asPieces(removed, "")) {
		if piece.Path != "" {
			left = Append(left, piece.Extent)
		}
	}
	return left
}

// Total is the number of bytes in the extents.
func Total(extents []Extent) (bytes int64) {
	for _, extent := range extents {
		bytes += extent.Length
	}
	return bytes
}

// DataExtents lists the parts of a file that are not holes. Some file systems
// report holes as data, so the list may cover zeros too.
func DataExtents(file *os.File) ([]Extent, error) {
	var extents []Extent
	for offset := int64(0); ; {
		start, err := file.Seek(offset, unix.SEEK_DATA)
		if errors.Is(err, unix.ENXIO) {
			return extents, nil
		}
		if err == nil {
			offset, err = file.Seek(start, unix.SEEK_HOLE)
		}
		if err != nil {
			return nil, err
		}
		extents = append(extents, Extent{start, offset - start})
	}
}

// Copy writes each extent of from to the same offset of to. It shares blocks
// where the file system can, and moves the files' positions.
func Copy(to, from *os.File, extents ...Extent) error {
	for _, extent := range extents {
		for _, file := range []*os.File{to, from} {
			if _, err := file.Seek(extent.Offset, io.SeekStart); err != nil {
				return err
			}
		}
		if _, err := io.CopyN(to, from, extent.Length); errors.Is(err, io.EOF) {
			return fmt.Errorf("%s ends before byte %d", from.Name(), extent.End())
		} else if err != nil {
			return err
		}
	}
	return nil
}

// Create makes a file of size bytes that is all holes, and lets fill write to it.
// If that fails, the file is removed.
func Create(path string, size int64, fill func(*os.File) error) error {
	file, err := os.OpenFile(path, os.O_RDWR|os.O_CREATE|os.O_TRUNC, 0o600)
	if err != nil {
		return err
	}
	if err = file.Truncate(size); err == nil {
		err = fill(file)
	}
	if err = errors.Join(err, file.Close()); err != nil {
		_ = os.Remove(path)
	}
	return err
}

// Clone copies a file and keeps its holes: by reflink if the file system has them.
func Clone(to, from string) error {
	source, err := os.Open(from)
	if err != nil {
		return err
	}
	defer source.Close()
	info, err := source.Stat()
	if err != nil {
		return err
	}
	return Create(to, info.Size(), func(target *os.File) error {
		if unix.IoctlFileClone(int(target.Fd()), int(source.Fd())) == nil {
			return nil
		}
		extents, err := DataExtents(source)
		if err != nil {
			return err
		}
		return Copy(target, source, extents...)
	})
}

// FileExtents is DataExtents for a path.
func FileExtents(path string) ([]Extent, error) {
	file, err := os.Open(path)
	if err != nil {
		return nil, err
	}
	defer file.Close()
	return DataExtents(file)
}
