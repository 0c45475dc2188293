package transfer

import (
	"context"
	"errors"
	"os"
	"slices"
	"sort"
	"sync/atomic"

	"golang.org/x/sync/errgroup"

	"github.com/forkd/forkd/core/layer"
)

// Download fills a file from a store, in any order. It writes only what has its hash, and is safe for concurrent use.
type Download struct {
	link  Link
	index *Index
	file  *os.File
	// resumed means that the file may have frames from an earlier attempt.
	resumed bool
	// here is by chunk and frame.
	here [][]atomic.Bool
}

// Begin opens or creates the file at path. Close the download when done with it.
func (l Link) Begin(index *Index, path string) (*Download, error) {
	file, err := os.OpenFile(path, os.O_RDWR|os.O_CREATE, 0o600)
	if err != nil {
		return nil, err
	}
	info, err := file.Stat()
	if err == nil && info.Size() != index.Size {
		err = file.Truncate(index.Size)
	}
	if err != nil {
		return nil, errors.Join(err, file.Close())
	}
	d := &Download{link: l, index: index, file: file, resumed: info.Size() > 0}
	for _, c := range index.Chunks {
		d.here = append(d.here, make([]atomic.Bool, len(c.Frames)))
	}
	return d, nil
}

// Close leaves the file as it is.
func (d *Download) Close() { _ = d.file.Close() }

// Finish fetches all that is not here yet, and makes the file durable.
func (d *Download) Finish(ctx context.Context) error {
	group, fetching := errgroup.WithContext(ctx)
	group.SetLimit(workers)
	for i, c := range d.index.Chunks {
		group.Go(func() error { return d.fetchFrames(fetching, i, 0, len(c.Frames)) })
	}
	if err := group.Wait(); err != nil {
		return err
	}
	return d.file.Sync()
}

// Fetch returns once a range of the file can be read.
func (d *Download) Fetch(ctx context.Context, wanted layer.Extent) error {
	chunks := d.index.Chunks
	first := sort.Search(len(chunks), func(i int) bool { return chunks[i].Frames[len(chunks[i].Frames)-1].At.End() > wanted.Offset })
	for i := first; i < len(chunks) && chunks[i].Frames[0].At.Offset < wanted.End(); i++ {
		frames := chunks[i].Frames
		from := sort.Search(len(frames), func(j int) bool { return frames[j].At.End() > wanted.Offset })
		to := sort.Search(len(frames), func(j int) bool { return frames[j].At.Offset >= wanted.End() })
		if err := d.fetchFrames(ctx, i, from, to); err != nil {
			return err
		}
	}
	return nil
}

// fetchFrames takes one request, from the first frame that is missing to the last.
func (d *Download) fetchFrames(ctx context.Context, i, from, to int) error {
	if err := context.Cause(ctx); err != nil {
		return err
	}
	for from < to && d.has(i, from) {
		from++
	}
	for from < to && d.has(i, to-1) {
		to--
	}
	if from == to {
		return nil
	}
	c := d.index.Chunks[i]
	frames := c.Frames[from:to]
	var plain []byte
	packed, err := d.link.Store.GetPart(ctx, c.Object, packedBytes(c.Frames[:from]), packedBytes(frames), func(packed []byte) (sound bool) {
		plain, sound = unpack(frames, packed)
		return sound
	})
	if err != nil {
		return err
	}
	d.link.Progress.Moved.Add(int64(len(packed)))
	for j, f := range frames {
		if _, err := d.file.WriteAt(plain[:f.At.Length], f.At.Offset); err != nil {
			return err
		}
		plain = plain[f.At.Length:]
		d.mark(i, from+j)
	}
	return nil
}

func packedBytes(frames []frame) (bytes int64) {
	for _, f := range frames {
		bytes += f.Packed
	}
	return bytes
}

func unpack(frames []frame, packed []byte) (plain []byte, sound bool) {
	one := make([]byte, 0, frameSize)
	plain = slices.Grow(plain, int(min(chunk{Frames: frames}.plainBytes(), 2*window)))
	for _, f := range frames {
		decoded, err := frameDecoder().DecodeAll(packed[:f.Packed], one)
		if err != nil || int64(len(decoded)) != f.At.Length || !f.matches(decoded) {
			return nil, false
		}
		plain, packed = append(plain, decoded...), packed[f.Packed:]
	}
	return plain, true
}

func (d *Download) has(i, j int) bool {
	if f := d.index.Chunks[i].Frames[j]; d.resumed && !d.here[i][j].Load() {
		plain := make([]byte, f.At.Length)
		if _, err := d.file.ReadAt(plain, f.At.Offset); err == nil && f.matches(plain) {
			d.mark(i, j)
		}
	}
	return d.here[i][j].Load()
}

func (d *Download) mark(i, j int) {
	if !d.here[i][j].Swap(true) {
		d.link.Progress.Done.Add(d.index.Chunks[i].Frames[j].At.Length)
	}
}

// FetchFile puts a whole file at path. What it has fetched before a failure waits in the cache for the next attempt.
func (l Link) FetchFile(ctx context.Context, file File, index *Index, path string) error {
	partial, release, err := l.Cache.partial(ctx, file.Index.SHA256)
	if err != nil {
		return err
	}
	defer release()
	download, err := l.Begin(index, partial)
	if err != nil {
		return err
	}
	defer download.Close()
	if err := download.Finish(ctx); err != nil {
		return err
	}
	return os.Rename(partial, path)
}

// Remember is for a file that has proved to have its hash, which then need not be read to be sent on.
func (l Link) Remember(file File, index *Index) {
	if packed, err := index.encode(); err == nil {
		l.Cache.keepIndex(layer.Content{Size: index.Size, SHA256: file.SHA256}, packed)
	}
}

// SetAside keeps a fetched file for the next attempt at a snapshot.
func (l Link) SetAside(ctx context.Context, file File, path string) {
	if partial, release, err := l.Cache.partial(context.WithoutCancel(ctx), file.Index.SHA256); err == nil {
		_ = os.Rename(path, partial) // or it is fetched again
		release()
	}
}
