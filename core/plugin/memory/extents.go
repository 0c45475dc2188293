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
