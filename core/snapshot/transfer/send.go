package transfer

import (
	"bytes"
	"cmp"
	"context"
	"crypto/sha256"
	"encoding/binary"
	"encoding/json"
	"errors"
	"fmt"
	"hash"
	"maps"
	"os"
	"slices"
	"strings"
	"sync/atomic"

	"golang.org/x/sync/errgroup"

	"github.com/forkd/forkd/core/base/fsutil"
	"github.com/forkd/forkd/core/image"
	"github.com/forkd/forkd/core/layer"
	"github.com/forkd/forkd/core/snapshot/objstore"
	"github.com/forkd/forkd/core/snapshot/pack"
)

// source is a file to send. A layer's part has extents, and any other file is sent whole.
type source struct {
	path    string
	content layer.Content
	isPart  bool
}

func wholeFile(ctx context.Context, path, sum string) (source, error) {
	info, err := os.Stat(path)
	if err != nil {
		return source{}, err
	}
	if sum == "" {
		sum, err = fsutil.HashFile(ctx, path)
	}
	return source{path: path, content: layer.Content{Size: info.Size(), SHA256: sum, Extents: []layer.Extent{{Length: info.Size()}}}}, err
}

// Publish gives the store what it lacks of a snapshot, points the store's name at that, and returns its root.
func (l Link) Publish(ctx context.Context, c pack.Contents) (objstore.Object, error) {
	return l.Store.Publish(ctx, func(collection string) (objstore.Object, []objstore.Object, error) {
		l.collection = collection
		return l.send(ctx, c)
	})
}

// send returns the root and all that this needs.
func (l Link) send(ctx context.Context, c pack.Contents) (root objstore.Object, needed []objstore.Object, err error) {
	state, err := wholeFile(ctx, c.State, "")
	sources, blobs := []source{state}, slices.Sorted(maps.Keys(c.Blobs))
	for _, blob := range blobs {
		file, fileErr := wholeFile(ctx, c.Blobs[blob], strings.TrimPrefix(string(blob), "sha256:"))
		sources, err = append(sources, file), errors.Join(err, fileErr)
	}
	if err != nil {
		return root, nil, err
	}
	for _, stacked := range c.Layers {
		for _, part := range layer.Parts {
			sources = append(sources, source{stacked.Path(part), stacked.Parts[part], true})
		}
	}
	for _, s := range sources {
		l.Progress.Total.Add(layer.Total(s.content.Extents))
	}
	files := make([]File, len(sources))
	for i, s := range sources {
		index, o, err := l.sendFile(ctx, s)
		if err != nil {
			return root, nil, err
		}
		files[i], needed = File{s.content.SHA256, o}, append(needed, o)
		for _, listed := range index.Chunks {
			needed = append(needed, listed.Object)
		}
	}
	described := Root{Format: Format, Manifest: c.Manifest, State: files[0], Blobs: map[image.Digest]File{}}
	for i, blob := range blobs {
		described.Blobs[blob] = files[1+i]
	}
	for pair := range slices.Chunk(files[1+len(blobs):], len(layer.Parts)) {
		described.Layers = append(described.Layers, map[layer.Part]File{layer.Parts[0]: pair[0], layer.Parts[1]: pair[1]})
	}
	encoded, err := json.Marshal(described)
	if err == nil {
		root, err = l.Offer(ctx, encoded)
	}
	slices.SortFunc(needed, func(a, b objstore.Object) int { return cmp.Compare(a.SHA256, b.SHA256) })
	return root, slices.Compact(needed), err
}

// Offer stores data, unless the store has it.
func (l Link) Offer(ctx context.Context, data []byte) (objstore.Object, error) {
	o := objstore.ObjectOf(data)
	has, err := l.Store.Has(ctx, o)
	if has && l.Verify {
		if _, err = l.Store.Get(ctx, o); errors.Is(err, objstore.ErrDamaged) {
			has, err = false, nil
		}
	}
	if has || err != nil {
		return o, err
	}
	if _, err = l.Store.Put(ctx, data); err == nil {
		l.Progress.Moved.Add(o.Size)
	}
	if err == nil && l.Verify { // a registry keeps a blob that it believes it has
		_, err = l.Store.Get(ctx, o)
	}
	return o, err
}

// hasFile goes by the index alone in a store that was never collected. A collection may have left one without its chunks.
func (l Link) hasFile(ctx context.Context, o objstore.Object, index *Index) (bool, error) {
	has, err := l.Store.Has(ctx, o)
	key := [2]string{l.collection, o.SHA256}
	if _, checked := l.Cache.whole.Load(key); !has || err != nil || l.collection == "" || checked {
		return has, err
	}
	group, asking := errgroup.WithContext(ctx)
	group.SetLimit(workers)
	var lacks atomic.Bool
	for _, c := range index.Chunks {
		group.Go(func() error {
			has, err := l.Store.Has(asking, c.Object)
			lacks.CompareAndSwap(false, !has)
			return err
		})
	}
	if err := group.Wait(); err != nil || lacks.Load() {
		return false, err
	} else if len(index.Chunks) > workers { // a small one is as soon asked for again
		l.Cache.whole.Store(key, true)
	}
	return true, nil
}

// sendFile sends the index last, so a store that has that has had the rest.
func (l Link) sendFile(ctx context.Context, s source) (*Index, objstore.Object, error) {
	packed := l.Cache.index(s.content)
	if index, err := decodeIndex(packed); err == nil && !l.Verify {
		o := objstore.ObjectOf(packed)
		if has, err := l.hasFile(ctx, o, index); has || err != nil {
			l.Progress.Done.Add(layer.Total(s.content.Extents))
			return index, o, err
		}
	}
	index, err := l.sendChunks(ctx, s)
	if err == nil {
		packed, err = index.encode()
	}
	if err != nil {
		return nil, objstore.Object{}, err
	}
	l.Cache.keepIndex(s.content, packed)
	o, err := l.Offer(ctx, packed)
	return index, o, err
}

func (l Link) sendChunks(ctx context.Context, s source) (*Index, error) {
	group, sending := errgroup.WithContext(ctx)
	group.SetLimit(workers)
	var chunks []*chunk
	err := l.cut(sending, s, func(frames []frame, plain []byte) {
		c := &chunk{Frames: frames}
		chunks = append(chunks, c)
		group.Go(func() (err error) {
			if c.Object, err = l.Offer(sending, c.pack(plain)); err == nil {
				l.Progress.Done.Add(int64(len(plain)))
			}
			return err
		})
	})
	if err := cmp.Or(group.Wait(), err); err != nil {
		return nil, err
	}
	index := &Index{Size: s.content.Size}
	if s.isPart {
		index.Extents = s.content.Extents
	}
	for _, c := range chunks {
		index.Chunks = append(index.Chunks, *c)
	}
	return index, nil
}

// pack also fills in the frames.
func (c *chunk) pack(plain []byte) (packed []byte) {
	for i := range c.Frames {
		f, before := &c.Frames[i], len(packed)
		sum := sha256.Sum256(plain[:f.At.Length])
		packed = encoder().EncodeAll(plain[:f.At.Length], packed)
		f.Packed, f.SHA256, plain = int64(len(packed)-before), sum[:], plain[f.At.Length:]
	}
	return packed
}

// cut passes on each chunk's frames and their bytes, and fails at the end if the file does not have its hash.
func (l Link) cut(ctx context.Context, s source, emit func([]frame, []byte)) error {
	file, err := os.Open(s.path)
	if err != nil {
		return err
	}
	defer file.Close()
	c := cutter{emit: emit, sum: sha256.New()}
	buffer := make([]byte, leastChunk)
	for _, extent := range s.content.Extents {
		if s.isPart {
			_ = binary.Write(c.sum, binary.LittleEndian, extent)
		}
		for at := extent.Offset; at < extent.End(); {
			data := buffer[:min(extent.End()-at, leastChunk-at%leastChunk)]
			if _, err := file.ReadAt(data, at); cmp.Or(err, context.Cause(ctx)) != nil {
				return fmt.Errorf("reading %s: %w", s.path, cmp.Or(err, context.Cause(ctx)))
			}
			l.Progress.Done.Add(c.add(at, data))
			at += int64(len(data))
		}
	}
	if fmt.Sprintf("%x", c.sum.Sum(nil)) != s.content.SHA256 {
		return fmt.Errorf("%s is damaged: its data no longer matches its SHA-256", s.path)
	}
	c.flush()
	return nil
}

type cutter struct {
	emit   func([]frame, []byte)
	sum    hash.Hash
	frames []frame
	plain  []byte
}

var zeroPage [pageSize]byte

// add returns how many bytes it left out.
func (c *cutter) add(at int64, data []byte) (zeros int64) {
	c.sum.Write(data)
	for len(data) > 0 {
		page := data[:min(int64(len(data)), pageSize-at%pageSize)]
		if bytes.Equal(page, zeroPage[:len(page)]) {
			zeros += int64(len(page))
		} else {
			c.addPage(at, page)
		}
		at, data = at+int64(len(page)), data[len(page):]
	}
	return zeros
}

func (c *cutter) addPage(at int64, page []byte) {
	if len(c.plain) >= leastChunk && c.frames[len(c.frames)-1].At.Offset/window != at/window {
		c.flush()
	}
	if last := len(c.frames) - 1; last >= 0 && c.frames[last].At.End() == at && at%frameSize != 0 {
		c.frames[last].At.Length += int64(len(page))
	} else {
		c.frames = append(c.frames, frame{At: layer.Extent{Offset: at, Length: int64(len(page))}})
	}
	c.plain = append(c.plain, page...)
}

func (c *cutter) flush() {
	if len(c.frames) > 0 {
		c.emit(c.frames, c.plain)
	}
	c.frames, c.plain = nil, nil
}
