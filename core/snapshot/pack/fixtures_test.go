package pack

import (
	"archive/tar"
	"bytes"
	"crypto/sha256"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"math/rand/v2"
	"os"
	"path/filepath"
	"testing"

	"github.com/klauspost/compress/zstd"
	"github.com/stretchr/testify/require"

	"github.com/forkd/forkd/core/errdefs"
	"github.com/forkd/forkd/core/image"
	"github.com/forkd/forkd/core/layer"
)

const (
	memorySize = 16 * pageSize
	diskSize   = 8*pageSize + 100
)

func noise(seed byte, size int) []byte {
	data := make([]byte, size)
	_, _ = rand.NewChaCha8([32]byte{seed}).Read(data)
	return data
}

func hashOf(data []byte) string { return fmt.Sprintf("%x", sha256.Sum256(data)) }

func digestOf(data []byte) image.Digest { return image.Digest(digestPrefix + hashOf(data)) }

func writeTemp(t *testing.T, data []byte) string {
	t.Helper()
	path := filepath.Join(t.TempDir(), "file")
	require.NoError(t, os.WriteFile(path, data, 0o600))
	return path
}

func readFile(t *testing.T, path string) []byte {
	t.Helper()
	data, err := os.ReadFile(path)
	require.NoError(t, err)
	return data
}

// extents takes pairs of offset and length.
func extents(pairs ...int64) (list []layer.Extent) {
	for i := 0; i < len(pairs); i += 2 {
		list = append(list, layer.Extent{Offset: pairs[i], Length: pairs[i+1]})
	}
	return list
}

func newLayer(t *testing.T, memory, disk []byte, memoryExtents, diskExtents []layer.Extent) *layer.Layer {
	t.Helper()
	dir := t.TempDir()
	require.NoError(t, os.WriteFile(filepath.Join(dir, string(layer.Memory)), memory, 0o600))
	require.NoError(t, os.WriteFile(filepath.Join(dir, string(layer.Disk)), disk, 0o600))
	l, err := layer.Finish(dir, memoryExtents, diskExtents)
	require.NoError(t, err)
	l, err = l.Persist()
	require.NoError(t, err)
	return l
}

// sample has noise outside its extents too, which a pack must leave behind.
func sample(t *testing.T) Contents {
	t.Helper()
	kernel, root := noise(1, 700), bytes.Repeat([]byte("root image "), 30_000)
	overwritten := noise(2, memorySize)
	clear(overwritten[:pageSize])
	return Contents{
		Manifest: json.RawMessage("{\n  \"tag\": \"<a&b>\"\n}\n"),
		State:    writeTemp(t, noise(3, 300)),
		Layers: layer.Chain{
			newLayer(t, noise(4, memorySize), noise(5, diskSize), extents(0, 2*pageSize, memorySize-50, 50), extents(10, 20, 30, 5, diskSize-200, 200)),
			newLayer(t, overwritten, noise(6, diskSize), extents(0, pageSize+7), nil),
		},
		Blobs: map[image.Digest]string{digestOf(kernel): writeTemp(t, kernel), digestOf(root): writeTemp(t, root)},
	}
}

func packed(t *testing.T, c Contents) []byte {
	t.Helper()
	var pack bytes.Buffer
	require.NoError(t, Write(t.Context(), &pack, c))
	return pack.Bytes()
}

func unpack(t *testing.T, source io.Reader) (Contents, error) {
	t.Helper()
	r, err := Open(source)
	if err != nil {
		return Contents{}, err
	}
	defer r.Close()
	return r.Extract(t.Context(), t.TempDir(), nil)
}

func requireRefused(t *testing.T, pack []byte, class errdefs.Class, words string) {
	t.Helper()
	_, err := unpack(t, bytes.NewReader(pack))
	require.ErrorContains(t, err, words)
	require.Equal(t, class, errdefs.ClassOf(err), err)
}

func requireSame(t *testing.T, want, got Contents) {
	t.Helper()
	require.Equal(t, want.Manifest, got.Manifest)
	require.Equal(t, readFile(t, want.State), readFile(t, got.State))
	require.Len(t, got.Blobs, len(want.Blobs))
	for digest := range want.Blobs {
		require.Equal(t, digest, digestOf(readFile(t, got.Blobs[digest])))
	}
	require.Len(t, got.Layers, len(want.Layers))
	for i, original := range want.Layers {
		reopened, err := layer.Open(got.Layers[i].Dir)
		require.NoError(t, err)
		require.Equal(t, got.Layers[i], reopened)
		require.Equal(t, original.Parts, reopened.Parts)
		for _, part := range layer.Parts {
			source := readFile(t, original.Path(part))
			expected := make([]byte, len(source))
			for _, extent := range original.Parts[part].Extents {
				copy(expected[extent.Offset:extent.End()], source[extent.Offset:])
			}
			require.Equal(t, hashOf(expected), hashOf(readFile(t, reopened.Path(part))), "%s of layer %d", part, i)
		}
	}
}

// member is a tar entry. Its size is that of its data.
type member struct {
	tar.Header
	data []byte
}

func plainFile(name string, data []byte) member {
	return member{tar.Header{Name: name, Typeflag: tar.TypeReg}, data}
}

func tarOf(t *testing.T, members ...member) []byte {
	t.Helper()
	var out bytes.Buffer
	archive := tar.NewWriter(&out)
	for _, m := range members {
		m.Size = int64(len(m.data))
		require.NoError(t, archive.WriteHeader(&m.Header))
		_, err := archive.Write(m.data)
		require.NoError(t, err)
	}
	require.NoError(t, archive.Close())
	return out.Bytes()
}

func compress(t *testing.T, data []byte, options ...zstd.EOption) []byte {
	t.Helper()
	encoder, err := zstd.NewWriter(nil, append(options, zstd.WithEncoderLevel(zstd.SpeedFastest), zstd.WithEncoderConcurrency(1))...)
	require.NoError(t, err)
	return encoder.EncodeAll(data, nil)
}

// draft is a pack taken apart, for a test to change.
type draft struct {
	header
	// members follow the header.
	members []member
}

// The positions in the draft of a sample.
const (
	manifestAt = iota
	stateAt
	baseMemoryAt
)

func takeApart(t *testing.T, pack []byte) *draft {
	t.Helper()
	decoder, err := zstd.NewReader(bytes.NewReader(pack), zstd.WithDecoderConcurrency(1))
	require.NoError(t, err)
	defer decoder.Close()
	var members []member
	for archive := tar.NewReader(decoder); ; {
		found, err := archive.Next()
		if errors.Is(err, io.EOF) {
			break
		}
		require.NoError(t, err)
		data, err := io.ReadAll(archive)
		require.NoError(t, err)
		members = append(members, plainFile(found.Name, data))
	}
	d := &draft{members: members[1:]}
	require.NoError(t, json.Unmarshal(members[0].data, &d.header))
	return d
}

func (d *draft) editPart(index int, part layer.Part, edit func(*partEntry)) {
	declared := d.Layers[index][part]
	edit(&declared)
	d.Layers[index][part] = declared
}

func (d *draft) tar(t *testing.T) []byte {
	t.Helper()
	encoded, err := json.Marshal(d.header)
	require.NoError(t, err)
	return tarOf(t, append([]member{plainFile(headerName, encoded)}, d.members...)...)
}

func (d *draft) pack(t *testing.T) []byte { return compress(t, d.tar(t)) }
