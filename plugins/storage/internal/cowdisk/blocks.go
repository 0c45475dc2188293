package cowdisk

import (
	"maps"
	"math/bits"
	"slices"

	"github.com/forkd/forkd/core/layer"
)

const (
	blockSize     = 4096
	blocksPerWord = 64
)

// blockSet is a bitmap that keeps only its words that are not zero, so a disk's size costs nothing.
type blockSet map[int64]uint64

// has takes any offset within the block.
func (s blockSet) has(offset int64) bool {
	block := offset / blockSize
	return s[block/blocksPerWord]&(1<<(block%blocksPerWord)) != 0
}

func (s blockSet) hasAll(extent layer.Extent) bool {
	for offset := blockStart(extent.Offset); offset < extent.End(); offset += blockSize {
		if !s.has(offset) {
			return false
		}
	}
	return true
}

// add takes every block that the extent touches.
func (s blockSet) add(extent layer.Extent) {
	for block := extent.Offset / blockSize; block*blockSize < extent.End(); block++ {
		s[block/blocksPerWord] |= 1 << (block % blocksPerWord)
	}
}

// remove takes out every block that the extent touches.
func (s blockSet) remove(extent layer.Extent) {
	for block := extent.Offset / blockSize; len(s) > 0 && block*blockSize < extent.End(); block++ {
		if s[block/blocksPerWord] &^= 1 << (block % blocksPerWord); s[block/blocksPerWord] == 0 {
			delete(s, block/blocksPerWord)
		}
	}
}

func (s blockSet) without(other blockSet) blockSet {
	left := blockSet{}
	for index, word := range s {
		if word &^= other[index]; word != 0 {
			left[index] = word
		}
	}
	return left
}

// extents are sorted, and end at size.
func (s blockSet) extents(size int64) []layer.Extent {
	var extents []layer.Extent
	for _, index := range slices.Sorted(maps.Keys(s)) {
		for word := s[index]; word != 0; {
			first := bits.TrailingZeros64(word)
			count := bits.TrailingZeros64(^(word >> first))
			offset := (index*blocksPerWord + int64(first)) * blockSize
			extents = layer.Append(extents, layer.Extent{Offset: offset, Length: min(int64(count)*blockSize, size-offset)})
			word &= ^uint64(0) << (first + count)
		}
	}
	return extents
}

func blockStart(offset int64) int64 { return offset &^ (blockSize - 1) }
