package transfer

import (
	"bytes"
	"encoding/json"
	"math/rand/v2"
	"os"
	"path/filepath"
	"testing"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/forkd/forkd/core/base/fsutil"
	"github.com/forkd/forkd/core/errdefs"
	"github.com/forkd/forkd/core/layer"
	"github.com/forkd/forkd/core/snapshot/objstore"
	"github.com/forkd/forkd/core/snapshot/pack"
)

func linkTo(t *testing.T, objects map[string][]byte) Link { return (&bucket{objects: objects}).link(t) }

// patchy has runs of zeros, of text and of noise.
func patchy(seed byte, size int) []byte {
	noise := rand.NewChaCha8([32]byte{seed})
	random, data := rand.New(noise), make([]byte, size)
	for rest := data; len(rest) > 0; {
		run := rest[:min(len(rest), 1+random.IntN(size/8+1))]
		switch random.IntN(3) {
		case 0:
			_, _ = noise.Read(run)
		case 1:
			copy(run, bytes.Repeat([]byte("text "), len(run)))
		}
		rest = rest[len(run):]
	}
	return data
}

func write(t *testing.T, path string, data []byte) string {
	require.NoError(t, os.WriteFile(path, data, 0o600))
	return path
}

func contentsOf(t *testing.T, state, memory, disk []byte) pack.Contents {
	dir := t.TempDir()
	write(t, filepath.Join(dir, string(layer.Memory)), memory)
	write(t, filepath.Join(dir, string(layer.Disk)), disk)
	l, err := layer.Finish(dir, []layer.Extent{{Length: int64(len(memory))}}, []layer.Extent{{Length: int64(len(disk))}})
	require.NoError(t, err)
	l, err = l.Persist()
	require.NoError(t, err)
	return pack.Contents{Manifest: json.RawMessage(`{"tag":"a"}`), State: write(t, filepath.Join(t.TempDir(), "state"), state), Layers: layer.Chain{l}}
}

func send(t *testing.T, link Link, state, memory, disk []byte) {
	_, err := link.Publish(t.Context(), contentsOf(t, state, memory, disk))
	require.NoError(t, err)
}

func published(t *testing.T, link Link) *Root {
	named, err := link.Store.Resolve(t.Context())
	require.NoError(t, err)
	root, err := link.Root(t.Context(), named)
	require.NoError(t, err)
	return root
}

func requireStored(t *testing.T, link Link, state, memory, disk []byte) {
	root := published(t, link)
	require.JSONEq(t, `{"tag":"a"}`, string(root.Manifest))
	for file, want := range map[File][]byte{root.State: state, root.Layers[0][layer.Memory]: memory, root.Layers[0][layer.Disk]: disk} {
		index, err := link.Index(t.Context(), file)
		require.NoError(t, err)
		path := filepath.Join(t.TempDir(), "fetched")
		require.NoError(t, link.FetchFile(t.Context(), file, index, path))
		got, err := os.ReadFile(path)
		require.NoError(t, err)
		require.True(t, bytes.Equal(want, got))
	}
}

func TestWhatIsSentComesBack(t *testing.T) {
	for seed, size := range []int{1, pageSize - 1, frameSize + 1, leastChunk, 3*window + 5} {
		link, state, memory, disk := linkTo(t, map[string][]byte{}), patchy(byte(seed), size), patchy(byte(seed+10), size), make([]byte, size)
		send(t, link, state, memory, disk)
		requireStored(t, link, state, memory, disk)

		link.Cache, link.Progress = &Cache{Dir: t.TempDir()}, &Progress{}
		send(t, link, state, memory, disk)
		require.Zero(t, link.Progress.Moved.Load(), "another host sends nothing of the same files")
		require.Equal(t, link.Progress.Total.Load(), link.Progress.Done.Load())
	}
}

func TestAStoredSnapshotOfFormatOneIsReadWhole(t *testing.T) {
	objects := map[string][]byte{}
	require.NoError(t, fsutil.ReadJSON("testdata/bucket-1.json", &objects))
	requireStored(t, linkTo(t, objects), []byte("device state"), append(make([]byte, 3*frameSize), bytes.Repeat([]byte("memory"), frameSize)...), []byte("disk"))
	_, err := parseRoot([]byte(`{"format": 2, "layers": "other"}`))
	require.ErrorIs(t, err, errdefs.Unsupported)
}

func TestAPageIsFetchedAloneAndTheRestAfterARestart(t *testing.T) {
	link, memory := linkTo(t, map[string][]byte{}), make([]byte, 2*window)
	_, _ = rand.NewChaCha8([32]byte{}).Read(memory)
	send(t, link, []byte("state"), memory, []byte("disk"))
	index, err := link.Index(t.Context(), published(t, link).Layers[0][layer.Memory])
	require.NoError(t, err)
	path := filepath.Join(t.TempDir(), "memory")
	moved := func(fetch func(*Download) error) int64 {
		link.Progress = &Progress{}
		download, err := link.Begin(index, path)
		require.NoError(t, err)
		defer download.Close()
		require.NoError(t, fetch(download))
		return link.Progress.Moved.Load()
	}
	require.InDelta(t, frameSize, moved(func(d *Download) error {
		return d.Fetch(t.Context(), layer.Extent{Offset: window + pageSize, Length: pageSize})
	}), 100)
	require.InDelta(t, window, moved(func(d *Download) error { return d.Fetch(t.Context(), layer.Extent{Length: window}) }), pageSize)
	require.InDelta(t, window-frameSize, moved(func(d *Download) error { return d.Finish(t.Context()) }), pageSize)
	got, err := os.ReadFile(path)
	require.NoError(t, err)
	require.True(t, bytes.Equal(memory, got))
}

func TestAnIndexThatLeavesItsFileIsRefused(t *testing.T) {
	for name, spoil := range map[string]func(*Index){
		"past the end": func(i *Index) { i.Size = 5 }, "negative": func(i *Index) { i.Chunks[0].Frames[0].At.Offset = -1 },
		"past its chunk": func(i *Index) { i.Chunks[0].Frames[0].Packed++ }, "twice": func(i *Index) { i.Chunks = append(i.Chunks, i.Chunks[0]) },
		"a path": func(i *Index) { i.Chunks[0].SHA256 = "../secret" }, "no frames": func(i *Index) { i.Chunks[0].Frames = nil },
	} {
		index := &Index{Size: 10, Chunks: []chunk{{objstore.ObjectOf([]byte("abc")), []frame{{At: layer.Extent{Length: 10}, Packed: 3}}}}}
		require.True(t, index.isSound())
		spoil(index)
		packed, err := index.encode()
		require.NoError(t, err)
		_, err = decodeIndex(packed)
		require.ErrorIs(t, err, errdefs.Invalid, name)
	}
}

func TestTheCacheKeepsTheNewestWithinItsLimit(t *testing.T) {
	cache := &Cache{Dir: t.TempDir(), Limit: 150 << 10}
	for age, name := range []string{"new", "middle", "old"} {
		path := write(t, filepath.Join(cache.Dir, name), bytes.Repeat([]byte{1}, 64<<10))
		require.NoError(t, os.Chtimes(path, time.Time{}, time.Now().Add(-time.Duration(age)*time.Hour)))
	}
	cache.Trim()
	names, err := fsutil.Names(cache.Dir)
	require.NoError(t, err)
	require.ElementsMatch(t, []string{"new", "middle"}, names)

	path, release, err := cache.partial(t.Context(), "busy")
	require.NoError(t, err)
	write(t, path, bytes.Repeat([]byte{1}, 200<<10))
	cache.Trim()
	require.FileExists(t, path)
	release()
	cache.Trim()
	require.NoFileExists(t, path)
}
