package pack

import (
	"cmp"
	"context"
	"crypto/sha256"
	"encoding/json"
	"fmt"
	"io"
	"maps"
	"os"
	"slices"
	"strings"

	"github.com/forkd/forkd/core/base/fsutil"
	"github.com/forkd/forkd/core/errdefs"
	"github.com/forkd/forkd/core/layer"
)

// item is an entry to write.
type item struct {
	entry
	name string
	// encode writes its bytes. path is the file that they come from.
	encode func(io.Writer) error
	path   string
}

// describe lists the entries for c, the header first, and holds that to the rules that a reader will.
// Only the device state has to be read: the rest comes with its hash.
func describe(ctx context.Context, c Contents) ([]item, error) {
	if !json.Valid(c.Manifest) {
		return nil, errdefs.Invalid.Errorf("the manifest to pack is not JSON")
	}
	sum, err := fsutil.HashFile(ctx, c.State)
	if err != nil {
		return nil, err
	}
	state, err := describeFile(ctx, stateName, c.State, sum)
	if err != nil {
		return nil, err
	}
	manifest := describeBytes(manifestName, c.Manifest)
	h, items := &header{Format: Format, Manifest: manifest.entry, State: state.entry}, []item{manifest, state}
	for i, l := range c.Layers {
		if !l.Persisted() {
			return nil, fmt.Errorf("the layer in %s cannot be packed before it is persisted", l.Dir)
		}
		parts := layerHeader{}
		for _, part := range layer.Parts {
			if parts[part], err = describePart(l, part); err != nil {
				return nil, err
			}
			items = append(items, item{parts[part].entry, partName(i, part), func(to io.Writer) error { return l.WritePart(ctx, to, part) }, l.Path(part)})
		}
		h.Layers = append(h.Layers, parts)
	}
	for _, digest := range slices.Sorted(maps.Keys(c.Blobs)) {
		if err := digest.Validate(); err != nil {
			return nil, err
		}
		sum := strings.TrimPrefix(string(digest), digestPrefix)
		blob, err := describeFile(ctx, blobName(entry{SHA256: sum}), c.Blobs[digest], sum)
		if err != nil {
			return nil, err
		}
		h.Blobs, items = append(h.Blobs, blob.entry), append(items, blob)
	}
	encoded, err := json.Marshal(h)
	return slices.Insert(items, 0, describeBytes(headerName, encoded)), cmp.Or(err, h.check())
}

func describeBytes(name string, data []byte) item {
	return item{entry: entry{Size: int64(len(data)), SHA256: fmt.Sprintf("%x", sha256.Sum256(data))}, name: name, encode: func(to io.Writer) error {
		_, err := to.Write(data)
		return err
	}}
}

func describeFile(ctx context.Context, name, path, sum string) (item, error) {
	info, err := os.Stat(path)
	if err != nil {
		return item{}, err
	}
	data, err := layer.FileExtents(path)
	return item{entry{info.Size(), sum, spaceOf(data)}, name, func(to io.Writer) error { return fsutil.CopyFile(ctx, to, path) }, path}, err
}

func describePart(l *layer.Layer, part layer.Part) (partEntry, error) {
	content := l.Parts[part]
	data, err := layer.FileExtents(l.Path(part))
	holes, count := layer.Subtract(content.Extents, data), int64(len(content.Extents))
	return partEntry{FullSize: content.Size, Extents: count, entry: entry{
		Size:   count*extentPrefixSize + layer.Total(content.Extents),
		SHA256: content.SHA256,
		Space:  spaceOf(layer.Subtract(content.Extents, holes)),
	}}, err
}

// spaceOf is the size of the pages that some sorted extents touch.
func spaceOf(extents []layer.Extent) int64 {
	var pages pageCounter
	for _, extent := range extents {
		pages.add(extent)
	}
	return pages.bytes
}
