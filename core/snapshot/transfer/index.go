// Package transfer sends a snapshot's files to a store, and fetches them from it.
//
// A file is cut into frames of at most 32 KiB, which leave out its zeros and are compressed one by one, so that
// a page can be fetched alone. Frames are joined into chunks, and an index lists a file's chunks. Chunks, indexes
// and the root that names a snapshot's indexes are all objects under their own hashes.
package transfer

import (
	"crypto/sha256"
	"encoding/json"
	"sync"

	"github.com/klauspost/compress/zstd"

	"github.com/forkd/forkd/core/errdefs"
	"github.com/forkd/forkd/core/layer"
	"github.com/forkd/forkd/core/snapshot/objstore"
)

const (
	pageSize  = 4096
	frameSize = 32 << 10
	// A chunk ends at a multiple of window once it has leastChunk, so the same region of two files tends to give the same chunk.
	window, leastChunk = 4 << 20, 1 << 20
	maxIndex           = 256 << 20
	maxFileSize        = 8 << 40
	// workers is how many chunks of a file travel at once.
	workers = 8
)

var (
	encoder = sync.OnceValue(func() *zstd.Encoder {
		e, _ := zstd.NewWriter(nil, zstd.WithEncoderLevel(zstd.SpeedFastest), zstd.WithEncoderCRC(false), zstd.WithLowerEncoderMem(true))
		return e
	})
	frameDecoder = sync.OnceValue(func() *zstd.Decoder { return newDecoder(frameSize) })
	indexDecoder = sync.OnceValue(func() *zstd.Decoder { return newDecoder(maxIndex) })
)

func newDecoder(limit uint64) *zstd.Decoder {
	d, _ := zstd.NewReader(nil, zstd.WithDecoderMaxMemory(limit))
	return d
}

// Index describes a file.
type Index struct {
	Size int64 `json:"size"`
	// Extents are those of a layer's part.
	Extents []layer.Extent `json:"extents,omitempty"`
	Chunks  []chunk        `json:"chunks"`
}

type chunk struct {
	objstore.Object
	Frames []frame `json:"frames"`
}

type frame struct {
	At layer.Extent `json:"at"`
	// Packed is its size in the chunk, and SHA256 the hash of its plain bytes.
	Packed int64  `json:"packed"`
	SHA256 []byte `json:"sha256"`
}

func (f frame) matches(plain []byte) bool {
	sum := sha256.Sum256(plain)
	return string(sum[:]) == string(f.SHA256)
}

func (c chunk) plainBytes() (bytes int64) {
	for _, f := range c.Frames {
		bytes += f.At.Length
	}
	return bytes
}

// Bytes is how much of the file is not zero.
func (i *Index) Bytes() (bytes int64) {
	for _, c := range i.Chunks {
		bytes += c.plainBytes()
	}
	return bytes
}

func (i *Index) encode() ([]byte, error) {
	plain, err := json.Marshal(i)
	return encoder().EncodeAll(plain, nil), err
}

func decodeIndex(packed []byte) (*Index, error) {
	index := &Index{}
	plain, err := indexDecoder().DecodeAll(packed, nil)
	if err == nil {
		err = json.Unmarshal(plain, index)
	}
	if err != nil {
		return nil, errdefs.Invalid.Errorf("a file's index is malformed: %.200s", err)
	} else if !index.isSound() {
		return nil, errdefs.Invalid.Errorf("a file's index has a range that is out of order or out of bounds")
	}
	return index, nil
}

func (i *Index) isSound() bool {
	if i.Size < 0 || i.Size > maxFileSize {
		return false
	}
	var end int64
	follows := func(e layer.Extent) bool {
		fits := e.Offset >= end && e.Length > 0 && e.Length <= i.Size-e.Offset
		end = e.End()
		return fits
	}
	for _, c := range i.Chunks {
		left := c.Size
		for _, f := range c.Frames {
			if !follows(f.At) || f.At.Length > frameSize || f.Packed <= 0 || f.Packed > left {
				return false
			}
			left -= f.Packed
		}
		if left != 0 || c.Check() != nil {
			return false
		}
	}
	end = 0
	for _, extent := range i.Extents {
		if !follows(extent) {
			return false
		}
	}
	return true
}
