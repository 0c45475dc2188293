package layer

import (
	"os"
	"slices"

	"github.com/forkd/forkd/core/errdefs"
)

// Chain is a stack of layers, the base first.
type Chain []*Layer

// Piece is a range of a chain's content, and the file that holds it at the same offset.
type Piece struct {
	Extent
	Path string
}

// Size returns the full size of a part. It fails if the layers disagree, but a disk may grow.
func (c Chain) Size(part Part) (size int64, err error) {
	if len(c) == 0 {
		return 0, errdefs.Invalid.Errorf("the chain has no layers")
	}
	for i, l := range c {
		if own := l.Parts[part].Size; i > 0 && (own < size || (own > size && part != Disk)) {
			return 0, errdefs.Invalid.Errorf("the layers of a chain have different %s sizes", part)
		}
		size = l.Parts[part].Size
	}
	return size, nil
}

// Pieces says, in order, which layer gives each range. What none covers is zero.
func (c Chain) Pieces(part Part) []Piece {
	// By halves, so that the work does not grow with depth times extents.
	if len(c) > 1 {
		return overlay(c[:len(c)/2].Pieces(part), c[len(c)/2:].Pieces(part))
	}
	if len(c) == 0 {
		return nil
	}
	return asPieces(c[0].Parts[part].Extents, c[0].Path(part))
}

// Over returns the pieces of a file's extents, and of what shows through of those beneath.
func Over(beneath []Piece, path string, extents []Extent) []Piece {
	return overlay(slices.Clone(beneath), asPieces(extents, path))
}

func asPieces(extents []Extent, path string) []Piece {
	pieces := make([]Piece, len(extents))
	for i, extent := range extents {
		pieces[i] = Piece{extent, path}
	}
	return pieces
}

// overlay uses up lower.
func overlay(lower, upper []Piece) []Piece {
	merged := make([]Piece, 0, len(lower)+len(upper))
	for _, top := range upper {
		for len(lower) > 0 && lower[0].Offset < top.End() {
			below := &lower[0]
			if visible := min(below.End(), top.Offset) - below.Offset; visible > 0 {
				merged = append(merged, Piece{Extent{below.Offset, visible}, below.Path})
			}
			if below.End() > top.End() {
				below.Extent = Extent{top.End(), below.End() - top.End()}
				break
			}
			lower = lower[1:]
		}
		merged = append(merged, top)
	}
	return append(merged, lower...)
}

// Flatten writes one part of the chain to a new sparse file.
func (c Chain) Flatten(part Part, path string) error {
	size, err := c.Size(part)
	if err != nil {
		return err
	}
	return Create(path, size, func(target *os.File) error { return CopyPieces(target, c.Pieces(part)) })
}

// CopyPieces writes each piece to its own offset of target.
func CopyPieces(target *os.File, pieces []Piece) error {
	byFile := map[string][]Extent{}
	for _, piece := range pieces {
		byFile[piece.Path] = append(byFile[piece.Path], piece.Extent)
	}
	for path, extents := range byFile {
		source, err := os.Open(path)
		if err != nil {
			return err
		}
		err = Copy(target, source, extents...)
		source.Close()
		if err != nil {
			return err
		}
	}
	return nil
}

// TotalOf is the number of bytes in the pieces.
func TotalOf(pieces []Piece) (bytes int64) {
	for _, piece := range pieces {
		bytes += piece.Length
	}
	return bytes
}
