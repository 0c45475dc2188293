package conformance

import (
	"os"
	"path/filepath"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/forkd/forkd/core/errdefs"
	"github.com/forkd/forkd/core/layer"
	"github.com/forkd/forkd/core/plugin"
	"github.com/forkd/forkd/core/plugin/memory"
	"github.com/forkd/forkd/core/plugin/storage"
)

type storageSuite struct {
	client storage.StorageClient
	dir    string
}

// Storage tests a storage backend.
func Storage(t *testing.T, spec plugin.Spec) {
	client, crash := start(t, storage.Kind, spec)
	s, ctx := storageSuite{client, spec.DataDir}, t.Context()
	got(client.Probe(ctx, &storage.ProbeRequest{})).ok(t)

	// A dot is a page that the layer does not hold, though its file has data there.
	s.addLayer(t, "base", "ab.d.f")
	s.addLayer(t, "middle", ".B..E.")
	s.addLayer(t, "top", ".2. ..")
	chain := []string{"base", "middle", "top"}
	const wanted = "a2  Ef"

	t.Run("a view follows the extent lists, in which zeros count", func(t *testing.T) {
		for _, file := range []bool{false, true} {
			require.Equal(t, wanted, s.readMemory(t, chain, file))
			require.Equal(t, "aB dEf", s.readMemory(t, chain[:2], file))
			require.Equal(t, "ab d f", s.readMemory(t, chain[:1], file))
		}
	})
	t.Run("disks are private, and last through a repeated call and a crash", func(t *testing.T) {
		first, second := s.createDisk(t, "first", chain), s.createDisk(t, "second", chain)
		writePage(t, first, 0, "X")
		writePage(t, second, 2, "Y")
		crash()
		require.Equal(t, "X2  Ef", readPages(t, s.createDisk(t, "first", chain)))
		require.Equal(t, "a2Y Ef", readPages(t, second))
		require.Equal(t, wanted, readPages(t, s.createDisk(t, "third", chain)))
	})
	t.Run("a seal holds one instant, and makes a layer", func(t *testing.T) {
		disk := s.createDisk(t, "sealed", chain)
		writePage(t, disk, 0, " ")
		writePage(t, disk, 2, "S")
		seal := &storage.Seal{Id: "sealed", Seal: "one"}
		got(client.SealDisk(ctx, seal)).ok(t)
		writePage(t, disk, 2, "L")
		got(client.SealDisk(ctx, seal)).ok(t)
		s.addSeal(t, "branch", seal)
		require.Equal(t, " 2S Ef", readPages(t, s.createDisk(t, "child", append(chain[:3:3], "branch"))))
		require.Equal(t, " 2L Ef", readPages(t, disk))
	})
	t.Run("a disk can start from a template", func(t *testing.T) {
		template := filepath.Join(s.dir, "template")
		require.NoError(t, os.WriteFile(template, pages("t t"), 0o600))
		disk := got(client.CreateDisk(ctx, &storage.CreateDiskRequest{Id: "blank", Template: template})).ok(t).GetPath()
		require.NoError(t, os.Remove(template))
		require.Equal(t, "t t", readPages(t, disk))
	})
	t.Run("what is missing or malformed is refused by class", func(t *testing.T) {
		got(client.ViewMemory(ctx, &storage.ViewMemoryRequest{Chain: []string{"base", "absent"}})).fails(t, errdefs.NotFound)
		got(client.ViewMemory(ctx, &storage.ViewMemoryRequest{Chain: []string{"../base"}})).fails(t, errdefs.Invalid)
		got(client.ViewMemory(ctx, &storage.ViewMemoryRequest{})).fails(t, errdefs.Invalid)
		got(client.CreateDisk(ctx, &storage.CreateDiskRequest{Id: "failed", Chain: []string{"absent"}})).fails(t, errdefs.NotFound)
		got(client.SealDisk(ctx, &storage.Seal{Id: "absent", Seal: "one"})).fails(t, errdefs.NotFound)
		got(client.RemoveLayer(ctx, &storage.Layer{Id: ".."})).fails(t, errdefs.Invalid)
	})
	t.Run("all that is listed can be removed, more than once", func(t *testing.T) {
		held := got(client.List(ctx, &storage.ListRequest{})).ok(t)
		require.ElementsMatch(t, []string{"base", "middle", "top", "branch"}, held.GetLayers())
		require.ElementsMatch(t, []string{"first", "second", "third", "sealed", "child", "blank"}, held.GetDisks())
		for range 2 {
			for _, id := range held.GetDisks() {
				got(client.ReleaseDisk(ctx, &storage.Instance{Id: id})).ok(t)
			}
			for _, id := range held.GetLayers() {
				got(client.RemoveLayer(ctx, &storage.Layer{Id: id})).ok(t)
			}
		}
		held = got(client.List(ctx, &storage.ListRequest{})).ok(t)
		require.Empty(t, append(held.GetLayers(), held.GetDisks()...))
	})
}

// addLayer gives memory and disk the same content.
func (s storageSuite) addLayer(t *testing.T, id, text string) {
	staged := got(os.MkdirTemp(s.dir, "staged-")).ok(t)
	var extents []layer.Extent
	for i, letter := range text {
		if letter != '.' {
			extents = layer.Append(extents, layer.Extent{Offset: int64(i) * page, Length: page})
		}
	}
	for _, part := range []layer.Part{layer.Memory, layer.Disk} {
		require.NoError(t, os.WriteFile(filepath.Join(staged, string(part)), pages(text), 0o600))
	}
	s.add(t, id, staged, extents, extents)
}

func (s storageSuite) addSeal(t *testing.T, id string, seal *storage.Seal) {
	staged := got(os.MkdirTemp(s.dir, "staged-")).ok(t)
	request := &storage.ExportSealRequest{Seal: seal, Path: filepath.Join(staged, string(layer.Disk))}
	extents := memory.DecodeExtents(got(s.client.ExportSeal(t.Context(), request)).ok(t).GetExtents())
	require.NoError(t, os.WriteFile(filepath.Join(staged, string(layer.Memory)), pages("......"), 0o600))
	s.add(t, id, staged, nil, extents)
}

func (s storageSuite) add(t *testing.T, id, staged string, memoryExtents, diskExtents []layer.Extent) {
	got(layer.Finish(staged, memoryExtents, diskExtents)).ok(t)
	for range 2 {
		got(s.client.AddLayer(t.Context(), &storage.AddLayerRequest{Id: id, Staged: staged})).ok(t)
	}
}

func (s storageSuite) readMemory(t *testing.T, chain []string, file bool) string {
	view := got(s.client.ViewMemory(t.Context(), &storage.ViewMemoryRequest{Chain: chain, File: file})).ok(t)
	require.Equal(t, file, view.GetFile() != "")
	return overlaid(t, view.GetFile(), view.GetSize(), append(view.GetPieces(), view.GetPatches()...))
}

func (s storageSuite) createDisk(t *testing.T, id string, chain []string) string {
	return got(s.client.CreateDisk(t.Context(), &storage.CreateDiskRequest{Id: id, Chain: chain})).ok(t).GetPath()
}

func writePage(t *testing.T, path string, index int64, letter string) {
	file := got(os.OpenFile(path, os.O_WRONLY, 0)).ok(t)
	got(file.WriteAt(pages(letter), index*page)).ok(t)
	require.NoError(t, file.Close())
}
