package conformance

import (
	"errors"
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
	crash  func()
}

// Storage tests a storage backend.
func Storage(t *testing.T, spec plugin.Spec) {
	client, crash := start(t, storage.Kind, spec)
	s, ctx := storageSuite{client, spec.DataDir, crash}, t.Context()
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
	t.Run("patches keep within their limit", func(t *testing.T) {
		s.addLayer(t, "whole", "abcdef")
		s.addLayer(t, "patch", "X..Y..")
		patched := []string{"whole", "patch"}
		require.Equal(t, "abcdef", s.readMemory(t, patched[:1], true))
		for _, limit := range []int64{6 * page, 2 * page, 2*page - 1, 0} {
			view := got(client.ViewMemory(ctx, &storage.ViewMemoryRequest{Chain: patched, File: true, MaxPatchBytes: limit})).ok(t)
			require.LessOrEqual(t, layer.TotalOf(memory.DecodePieces(view.GetPatches())), limit)
			require.Equal(t, "XbcYef", overlaid(t, view.GetFile(), view.GetSize(), view.GetPatches()))
		}
		s.removeLayers(t, patched...)
	})
	t.Run("layers can be located, and have their hashes once persisted", func(t *testing.T) {
		for range 2 {
			got(client.PersistLayers(ctx, &storage.Chain{Layers: chain})).ok(t)
		}
		var located layer.Chain
		for _, dir := range got(client.LocateLayers(ctx, &storage.Chain{Layers: chain})).ok(t).GetPaths() {
			l := got(layer.Open(dir)).ok(t)
			for _, part := range layer.Parts {
				require.Equal(t, got(l.Hash(part)).ok(t), l.Parts[part].SHA256)
			}
			located = append(located, l)
		}
		require.Equal(t, wanted, overlaid(t, "", 6*page, memory.EncodePieces(located.Pieces(layer.Disk))))
	})
	t.Run("a disk's measure, if there is one, follows what is written", func(t *testing.T) {
		disk, request := s.createDisk(t, "measured", chain), &storage.MeasureRequest{Ids: []string{"measured", "absent"}}
		defer func() { got(client.ReleaseDisk(ctx, &storage.Instance{Id: "measured"})).ok(t) }()
		writeAt(t, disk, pages("UVWXYZ"), 0)
		if sizes, err := client.MeasureDisks(ctx, request); !errors.Is(err, errdefs.Unsupported) {
			require.NoError(t, err)
			require.GreaterOrEqual(t, sizes.GetBytes()["measured"], int64(6*page))
			require.Zero(t, sizes.GetBytes()["absent"])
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
	t.Run("writes need not be aligned", func(t *testing.T) { s.testUnalignedWrites(t, chain) })
	t.Run("a rebased disk exports against its new chain", func(t *testing.T) { s.testRebase(t, chain) })
	t.Run("a discard, if there is one, spares what was written since it began", func(t *testing.T) { s.testDiscard(t, chain) })
	t.Run("disks match a model through random writes, seals and rebases", s.testAgainstModel)
	t.Run("what is missing or malformed is refused by class", func(t *testing.T) {
		got(client.ViewMemory(ctx, &storage.ViewMemoryRequest{Chain: []string{"base", "absent"}})).fails(t, errdefs.NotFound)
		got(client.ViewMemory(ctx, &storage.ViewMemoryRequest{Chain: []string{"../base"}})).fails(t, errdefs.Invalid)
		got(client.ViewMemory(ctx, &storage.ViewMemoryRequest{})).fails(t, errdefs.Invalid)
		got(client.CreateDisk(ctx, &storage.CreateDiskRequest{Id: "failed", Chain: []string{"absent"}})).fails(t, errdefs.NotFound)
		got(client.SealDisk(ctx, &storage.Seal{Id: "absent", Seal: "one"})).fails(t, errdefs.NotFound)
		got(client.SealDisk(ctx, &storage.Seal{Id: "first", Seal: "../one"})).fails(t, errdefs.Invalid)
		unsealed := &storage.ExportSealRequest{Seal: &storage.Seal{Id: "first", Seal: "absent"}, Path: filepath.Join(s.dir, "export")}
		got(client.ExportSeal(ctx, unsealed)).fails(t, errdefs.NotFound)
		got(client.PersistLayers(ctx, &storage.Chain{Layers: []string{"absent"}})).fails(t, errdefs.NotFound)
		got(client.LocateLayers(ctx, &storage.Chain{Layers: []string{"absent"}})).fails(t, errdefs.NotFound)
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
	staged, extents := s.export(t, seal)
	s.addDisk(t, id, staged, extents)
}

// export writes a seal to a new directory, twice.
func (s storageSuite) export(t *testing.T, seal *storage.Seal) (staged string, extents []layer.Extent) {
	staged = got(os.MkdirTemp(s.dir, "staged-")).ok(t)
	request := &storage.ExportSealRequest{Seal: seal, Path: filepath.Join(staged, string(layer.Disk))}
	extents = memory.DecodeExtents(got(s.client.ExportSeal(t.Context(), request)).ok(t).GetExtents())
	require.Equal(t, extents, memory.DecodeExtents(got(s.client.ExportSeal(t.Context(), request)).ok(t).GetExtents()))
	return staged, extents
}

// addDisk makes a layer of a directory that has only the disk file.
func (s storageSuite) addDisk(t *testing.T, id, staged string, extents []layer.Extent) {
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

func (s storageSuite) removeLayers(t *testing.T, ids ...string) {
	for _, id := range ids {
		got(s.client.RemoveLayer(t.Context(), &storage.Layer{Id: id})).ok(t)
	}
}

func writePage(t *testing.T, path string, index int64, letter string) {
	writeAt(t, path, pages(letter), index*page)
}

func writeAt(t *testing.T, path string, data []byte, offset int64) {
	file := got(os.OpenFile(path, os.O_WRONLY, 0)).ok(t)
	got(file.WriteAt(data, offset)).ok(t)
	require.NoError(t, file.Close())
}
