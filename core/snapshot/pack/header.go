// Package pack is the file that carries a snapshot to another data directory.
//
// A pack is a tar archive in one zstd frame. Its entries are, in this order:
//
//	forkd-pack.json               the header: the size and SHA-256 of all that follow
//	manifest.json                 the snapshot's manifest
//	vmstate                       the device state
//	layer-N/memory, layer-N/disk  for each layer, the base first
//	blobs/HEX                     for each blob
//
// A layer's entry holds, for each extent, its offset and length as little-endian
// uint64 and then its bytes. That is what the layer's own hash covers, so the
// entry and the layer have the same SHA-256.
//
// Names follow from positions in the header. A pack chooses no path.
package pack

import (
	"encoding/json"
	"fmt"

	"github.com/forkd/forkd/core/base/fsutil"
	"github.com/forkd/forkd/core/errdefs"
	"github.com/forkd/forkd/core/image"
	"github.com/forkd/forkd/core/layer"
)

// Format is the newest version of the pack format.
const Format = 1

const (
	headerName   = "forkd-pack.json"
	manifestName = "manifest.json"
	stateName    = "vmstate"
	blobsDir     = "blobs"
	digestPrefix = "sha256:"

	extentPrefixSize = 16
	pageSize         = 4096
	bufferSize       = 1 << 20
)

// The limits bound a reader's memory, and keep sums of sizes from overflowing.
const (
	maxHeader   = 1 << 20
	maxManifest = 1 << 20
	maxWindow   = 64 << 20
	maxLayers   = 2048
	maxBlobs    = 64
	maxExtents  = 1 << 22
	maxFileSize = 8 << 40
)

// Contents is what a pack carries.
type Contents struct {
	// Manifest is the snapshot's manifest: any JSON of at most 1 MiB.
	Manifest json.RawMessage
	// State is the path of the device state file.
	State string
	// Layers is the whole chain, persisted, the base first.
	Layers layer.Chain
	// Blobs gives the paths of the kernel, the initramfs and the image.
	Blobs map[image.Digest]string
}

type header struct {
	Format   int           `json:"format"`
	Manifest entry         `json:"manifest"`
	State    entry         `json:"state"`
	Layers   []layerHeader `json:"layers"`
	Blobs    []entry       `json:"blobs"`
}

// entry declares one file of the archive.
type entry struct {
	Size   int64  `json:"size"`
	SHA256 string `json:"sha256"`
	// Space is the most that it takes on disk, where pages of zeros are holes.
	Space int64 `json:"space"`
}

type layerHeader map[layer.Part]partEntry

type partEntry struct {
	entry
	// FullSize is the size of the guest's memory or disk.
	FullSize int64 `json:"full_size"`
	Extents  int64 `json:"extents"`
}

func (e entry) digest() image.Digest { return image.Digest(digestPrefix + e.SHA256) }

func layerDir(index int) string                  { return fmt.Sprintf("layer-%d", index) }
func partName(index int, part layer.Part) string { return layerDir(index) + "/" + string(part) }
func blobName(blob entry) string                 { return blobsDir + "/" + blob.SHA256 }

func parseHeader(data []byte) (*header, error) {
	// The version is read alone, since a newer format may have changed any other field.
	var version struct{ Format int }
	if err := json.Unmarshal(data, &version); err != nil {
		return nil, badHeader("%.200s", err)
	}
	if version.Format > Format {
		return nil, fsutil.CheckFormat("the pack", version.Format, Format)
	}
	h := &header{}
	if err := json.Unmarshal(data, h); err != nil {
		return nil, badHeader("%.200s", err)
	}
	return h, h.check()
}

func badHeader(format string, args ...any) error {
	return errdefs.Invalid.Errorf("the pack's header is invalid: "+format, args...)
}

func overLimit(what string, limit int64) error {
	return errdefs.TooLarge.Errorf("a pack is limited to %d %s", limit, what)
}

func (h *header) check() error {
	switch {
	case h.Format != Format:
		return badHeader("there is no format %d", h.Format)
	case h.Manifest.Size > maxManifest:
		return overLimit("bytes of manifest", maxManifest)
	case len(h.Layers) == 0:
		return badHeader("it has no layers")
	case len(h.Layers) > maxLayers:
		return overLimit("layers", maxLayers)
	case len(h.Blobs) > maxBlobs:
		return overLimit("blobs", maxBlobs)
	}
	if err := h.Manifest.check(manifestName); err != nil {
		return err
	}
	if err := h.State.check(stateName); err != nil {
		return err
	}
	seen := map[string]bool{}
	for _, blob := range h.Blobs {
		if err := blob.check("a blob"); err != nil {
			return err
		}
		if seen[blob.SHA256] {
			return badHeader("%s is repeated", blobName(blob))
		}
		seen[blob.SHA256] = true
	}
	return h.checkLayers()
}

func (h *header) checkLayers() error {
	var extents int64
	for i, parts := range h.Layers {
		if len(parts) != len(layer.Parts) {
			return badHeader("%s does not have just a memory and a disk", layerDir(i))
		}
		for _, part := range layer.Parts {
			declared, name := parts[part], partName(i, part)
			if err := declared.check(name); err != nil {
				return err
			}
			data := declared.Size - declared.Extents*extentPrefixSize
			switch {
			case declared.FullSize > maxFileSize:
				return overLimit("bytes a file", maxFileSize)
			case declared.Extents > maxExtents-extents:
				return overLimit("extents", maxExtents)
			case declared.FullSize <= 0, declared.Extents < 0, data < declared.Extents, data > declared.FullSize:
				return badHeader("the sizes of %s do not fit its extents", name)
			case declared.FullSize != h.Layers[0][part].FullSize:
				return badHeader("its layers have different %s sizes", part)
			}
			extents += declared.Extents
		}
	}
	return nil
}

func (e entry) check(name string) error {
	switch {
	case e.Size > maxFileSize, e.Space > maxFileSize:
		return overLimit("bytes a file", maxFileSize)
	case e.Size < 0, e.Space < 0:
		return badHeader("%s has a negative size", name)
	case e.digest().Validate() != nil:
		return badHeader("%s has no valid SHA-256", name)
	}
	return nil
}
