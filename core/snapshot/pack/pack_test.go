package pack

import (
	"bytes"
	"context"
	"encoding/json"
	"io"
	"maps"
	"os"
	"slices"
	"strings"
	"syscall"
	"testing"
	"testing/iotest"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/forkd/forkd/core/base/fsutil"
	"github.com/forkd/forkd/core/errdefs"
	"github.com/forkd/forkd/core/image"
	"github.com/forkd/forkd/core/layer"
)

func open(t *testing.T, source io.Reader) *Reader {
	t.Helper()
	r, err := Open(source)
	require.NoError(t, err)
	t.Cleanup(r.Close)
	return r
}

func TestRoundTripKeepsEveryByte(t *testing.T) {
	want := sample(t)
	pack := packed(t, want)
	for name, source := range map[string]io.Reader{
		"whole":             bytes.NewReader(pack),
		"a byte at a time":  iotest.OneByteReader(bytes.NewReader(pack)),
		"EOF with the data": iotest.DataErrReader(bytes.NewReader(pack)),
		"put together anew": bytes.NewReader(takeApart(t, pack).pack(t)),
	} {
		t.Run(name, func(t *testing.T) {
			got, err := unpack(t, source)
			require.NoError(t, err)
			requireSame(t, want, got)
		})
	}
}

func TestRoundTripOfExtentsLongerThanTheBuffer(t *testing.T) {
	const size = 2*bufferSize + 3*pageSize
	memory, want := noise(7, size), sample(t)
	clear(memory[bufferSize-5000 : bufferSize+9000])
	want.Layers = layer.Chain{newLayer(t, memory, memory, extents(1, size-2), extents(0, bufferSize, bufferSize+1, bufferSize))}
	got, err := unpack(t, bytes.NewReader(packed(t, want)))
	require.NoError(t, err)
	requireSame(t, want, got)
}

func TestHolesCostNoSpace(t *testing.T) {
	const size = 16 << 20
	data, want := make([]byte, size), sample(t)
	data[size/2] = 1
	path := writeTemp(t, nil)
	require.NoError(t, layer.Create(path, size, func(file *os.File) error {
		_, err := file.WriteAt([]byte{1}, size/2)
		return err
	}))
	want.Blobs = map[image.Digest]string{digestOf(data): path}
	r := open(t, bytes.NewReader(packed(t, want)))
	assert.Less(t, r.Space(nil), int64(size/4))
	got, err := r.Extract(t.Context(), t.TempDir(), nil)
	require.NoError(t, err)
	requireSame(t, want, got)
	var stat syscall.Stat_t
	require.NoError(t, syscall.Stat(got.Blobs[digestOf(data)], &stat))
	assert.Less(t, stat.Blocks*512, int64(size/4))
}

func TestBlobsAtHandAreNotWrittenAndNeedNoSpace(t *testing.T) {
	want := sample(t)
	d := takeApart(t, packed(t, want))
	d.Blobs[0].Space = maxFileSize
	held, dir := d.Blobs[0].digest(), t.TempDir()
	got, err := open(t, bytes.NewReader(d.pack(t))).Extract(t.Context(), dir, func(d image.Digest) bool { return d == held })
	require.NoError(t, err)
	delete(want.Blobs, held)
	requireSame(t, want, got)
	names, err := fsutil.Names(dir)
	require.NoError(t, err)
	assert.Equal(t, []string{"blob-1", "layer-0", "layer-1", "vmstate"}, names)
}

func TestOpenLeavesTheDataUnread(t *testing.T) {
	c := sample(t)
	c.State = writeTemp(t, noise(8, 2<<20))
	source := bytes.NewReader(packed(t, c))
	assert.Equal(t, c.Manifest, open(t, source).Manifest)
	assert.Greater(t, source.Len(), 1<<20)
}

func TestAPackBeyondTheFreeSpaceWritesNothing(t *testing.T) {
	d, dir := takeApart(t, packed(t, sample(t))), t.TempDir()
	d.editPart(0, layer.Disk, func(p *partEntry) { p.Space = maxFileSize })
	d.Layers = slices.Repeat(d.Layers[:1], maxLayers)
	_, err := open(t, bytes.NewReader(d.pack(t))).Extract(t.Context(), dir, nil)
	require.ErrorIs(t, err, errdefs.DiskFull)
	names, err := fsutil.Names(dir)
	require.NoError(t, err)
	assert.Empty(t, names)
}

func TestAFailingSourceKeepsItsClass(t *testing.T) {
	pack := packed(t, sample(t))
	for _, cause := range []error{errdefs.Unavailable.Errorf("gone"), syscall.EIO, io.ErrUnexpectedEOF} {
		for _, at := range []int{0, 5, 100, len(pack) / 2, len(pack) - 2, len(pack)} {
			_, err := unpack(t, io.MultiReader(bytes.NewReader(pack[:at]), iotest.ErrReader(cause)))
			require.ErrorIs(t, err, cause, "at %d", at)
			require.Equal(t, errdefs.ClassOf(cause), errdefs.ClassOf(err), "at %d", at)
		}
	}
}

func TestAFullDiskKeepsItsClass(t *testing.T) {
	full, err := os.OpenFile("/dev/full", os.O_WRONLY, 0)
	require.NoError(t, err)
	defer full.Close()
	c := sample(t)
	assert.Equal(t, errdefs.DiskFull, errdefs.ClassOf(Write(t.Context(), full, c)))

	r := open(t, bytes.NewReader(packed(t, c)))
	state := r.header.State
	err = r.archive.entry(stateName, state, func() error {
		return r.archive.copy(t.Context(), &fsutil.SparseWriter{File: full}, state.Size)
	})
	assert.Equal(t, errdefs.DiskFull, errdefs.ClassOf(err))
}

func TestBothDirectionsStopWithTheirContext(t *testing.T) {
	c := sample(t)
	ctx, cancel := context.WithCancel(t.Context())
	cancel()
	require.ErrorIs(t, Write(ctx, io.Discard, c), context.Canceled)
	_, err := open(t, bytes.NewReader(packed(t, c))).Extract(ctx, t.TempDir(), nil)
	require.ErrorIs(t, err, context.Canceled)
}

func TestWriteRefuses(t *testing.T) {
	for words, spoil := range map[string]func(*Contents) error{
		"memory is damaged: its data no longer matches": func(c *Contents) error {
			return os.WriteFile(c.Layers[1].Path(layer.Memory), noise(9, memorySize), 0o600)
		},
		"file is damaged: its data no longer matches": func(c *Contents) error {
			return os.WriteFile(c.Blobs[slices.Max(slices.Collect(maps.Keys(c.Blobs)))], []byte("other"), 0o600)
		},
		"ends before byte": func(c *Contents) error { return os.Truncate(c.Layers[0].Path(layer.Disk), 100) },
		"no such file":     func(c *Contents) error { return os.Remove(c.State) },
		"before it is persisted": func(c *Contents) (err error) {
			c.Layers[1], err = layer.Finish(c.Layers[1].Dir, nil, nil)
			return err
		},
		"different memory sizes": func(c *Contents) error {
			c.Layers[1] = newLayer(t, noise(9, 10), noise(9, diskSize), nil, nil)
			return nil
		},
		"no layers":       func(c *Contents) error { c.Layers = nil; return nil },
		"is not a digest": func(c *Contents) error { c.Blobs["../name"] = c.State; return nil },
		"is not JSON":     func(c *Contents) error { c.Manifest = nil; return nil },
		"bytes of manifest": func(c *Contents) (err error) {
			c.Manifest, err = json.Marshal(strings.Repeat("a", maxManifest))
			return err
		},
	} {
		t.Run(words, func(t *testing.T) {
			c := sample(t)
			require.NoError(t, spoil(&c))
			var partial bytes.Buffer
			require.ErrorContains(t, Write(t.Context(), &partial, c), words)
			_, err := unpack(t, &partial)
			require.ErrorIs(t, err, errdefs.Invalid, "what was written must not pass for a pack")
		})
	}
}

func TestTheLargestHeaderFitsItsLimit(t *testing.T) {
	largest := entry{Size: maxFileSize, Space: maxFileSize, SHA256: hashOf(nil)}
	part := partEntry{entry: largest, FullSize: maxFileSize, Extents: maxExtents}
	encoded, err := json.Marshal(header{
		Format: Format, Manifest: largest, State: largest, Blobs: slices.Repeat([]entry{largest}, maxBlobs),
		Layers: slices.Repeat([]layerHeader{{layer.Memory: part, layer.Disk: part}}, maxLayers),
	})
	require.NoError(t, err)
	assert.LessOrEqual(t, len(encoded), maxHeader)
}
