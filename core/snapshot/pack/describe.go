package pack

import (
	"context"
	"crypto/sha256"
	"encoding/json"
	"fmt"
	"maps"
	"os"
	"slices"
	"strings"

	"github.com/forkd/forkd/core/base/fsutil"
	"github.com/forkd/forkd/core/errdefs"
	"github.com/forkd/forkd/core/layer"
)

// describe makes the header for c, and holds it to the rules that a reader will.
// Only the device state has to be read: the rest comes with its hash.
func describe(ctx context.Context, c Contents) (*header, error) {
	if !json.Valid(c.Manifest) {
		return nil, errdefs.Invalid.Errorf("the manifest to pack is not JSON")
	}
	h := &header{Format: Format, Manifest: entry{Size: int64(len(c.Manifest)), SHA256: fmt.Sprintf("%x", sha256.Sum256(c.Manifest))}}
	var err error
	if h.State, err = describeFile(c.State); err == nil {
		h.State.SHA256, err = fsutil.HashFile(ctx, c.State)
	}
	if err != nil {
		return nil, err
	}
	for _, l := range c.Layers {
		parts, err := describeLayer(l)
		if err != nil {
			return nil, err
		}
		h.Layers = append(h.Layers, parts)
	}
	for _, digest := range slices.Sorted(maps.Keys(c.Blobs)) {
		if err := digest.Validate(); err != nil {
			return nil, err
		}
		blob, err := describeFile(c.Blobs[digest])
		if err != nil {
			return nil, err
		}
		blob.SHA256 = strings.TrimPrefix(string(digest), digestPrefix)
		h.Blobs = append(h.Blobs, blob)
	}
	return h, h.check()
}

// describeFile leaves the hash to its caller.
func describeFile(path string) (entry, error) {
	info, err := os.Stat(path)
	if err != nil {
		return entry{}, err
	}
	data, err := layer.FileExtents(path)
	return entry{Size: info.Size(), Space: spaceOf(data)}, err
}

func describeLayer(l *layer.Layer) (layerHeader, error) {
	if !l.Persisted() {
		return nil, fmt.Errorf("the layer in %s cannot be packed before it is persisted", l.Dir)
	}
	parts := layerHeader{}
	for _, part := range layer.Parts {
		content := l.Parts[part]
		data, err := layer.FileExtents(l.Path(part))
		if err != nil {
			return nil, err
		}
		holes, count := layer.Subtract(content.Extents, data), int64(len(content.Extents))
		parts[part] = partEntry{FullSize: content.Size, Extents: count, entry: entry{
			Size:   count*extentPrefixSize + layer.Total(content.Extents),
			SHA256: content.SHA256,
			Space:  spaceOf(layer.Subtract(content.Extents, holes)),
		}}
	}
	return parts, nil
}

// spaceOf is the size of the pages that some sorted extents touch.
func spaceOf(extents []layer.Extent) int64 {
	var pages pageCounter
	for _, extent := range extents {
		pages.add(extent)
	}
	return pages.bytes
}
