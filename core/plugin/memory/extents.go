package memory

import "github.com/forkd/forkd/core/layer"

// EncodeExtents converts the layer format's extents for the wire.
func EncodeExtents(extents []layer.Extent) []*Extent {
	encoded := make([]*Extent, len(extents))
	for i, extent := range extents {
		encoded[i] = &Extent{Offset: extent.Offset, Length: extent.Length}
	}
	return encoded
}

// DecodeExtents is the reverse of EncodeExtents.
func DecodeExtents(encoded []*Extent) []layer.Extent {
	extents := make([]layer.Extent, len(encoded))
	for i, extent := range encoded {
		extents[i] = layer.Extent{Offset: extent.GetOffset(), Length: extent.GetLength()}
	}
	return extents
}

// EncodePieces converts a chain's pieces for the wire.
func EncodePieces(pieces []layer.Piece) []*Piece {
	encoded := make([]*Piece, len(pieces))
	for i, piece := range pieces {
		encoded[i] = &Piece{Path: piece.Path, Offset: piece.Offset, Length: piece.Length}
	}
	return encoded
}

// DecodePieces is the reverse of EncodePieces.
func DecodePieces(encoded []*Piece) []layer.Piece {
	pieces := make([]layer.Piece, len(encoded))
	for i, piece := range encoded {
		pieces[i] = layer.Piece{Extent: layer.Extent{Offset: piece.GetOffset(), Length: piece.GetLength()}, Path: piece.GetPath()}
	}
	return pieces
}
