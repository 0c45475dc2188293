package memory

import "github.com/forkd/forkd/core/layer"

// EncodeExtents converts the layer format's extents for the wire.
func EncodeExtents(extents []layer.Extent) []*Extent {
	return convert(extents, func(e layer.Extent) *Extent { return &Extent{Offset: e.Offset, Length: e.Length} })
}

// DecodeExtents is the reverse of EncodeExtents.
func DecodeExtents(encoded []*Extent) []layer.Extent {
	return convert(encoded, func(e *Extent) layer.Extent { return layer.Extent{Offset: e.GetOffset(), Length: e.GetLength()} })
}

// EncodePieces converts a chain's pieces for the wire.
func EncodePieces(pieces []layer.Piece) []*Piece {
	return convert(pieces, func(p layer.Piece) *Piece { return &Piece{Path: p.Path, Offset: p.Offset, Length: p.Length} })
}

// DecodePieces is the reverse of EncodePieces.
func DecodePieces(encoded []*Piece) []layer.Piece {
	return convert(encoded, func(p *Piece) layer.Piece {
		return layer.Piece{Extent: layer.Extent{Offset: p.GetOffset(), Length: p.GetLength()}, Path: p.GetPath()}
	})
}

func convert[From, To any](from []From, one func(From) To) []To {
	to := make([]To, len(from))
	for i, item := range from {
		to[i] = one(item)
	}
	return to
}
