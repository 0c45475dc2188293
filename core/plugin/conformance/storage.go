package conformance

import (
	"bytes"
	"fmt"
	"math/rand/v2"
	"os"
	"path/filepath"
	"slices"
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

// export writes a seal to a new folder, twice.
func (s storageSuite) export(t *testing.T, seal *storage.Seal) (staged string, extents []layer.Extent) {
	staged = got(os.MkdirTemp(s.dir, "staged-")).ok(t)
	request := &storage.ExportSealRequest{Seal: seal, Path: filepath.Join(staged, string(layer.Disk))}
	extents = memory.DecodeExtents(got(s.client.ExportSeal(t.Context(), request)).ok(t).GetExtents())
	require.Equal(t, extents, memory.DecodeExtents(got(s.client.ExportSeal(t.Context(), request)).ok(t).GetExtents()))
	return staged, extents
}

// addDisk makes a layer of a folder that has only the disk file.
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

// trackedDisk drives one instance's disk as core does, beside a copy of what it should hold.
type trackedDisk struct {
	storageSuite
	t        *testing.T
	id, path string
	chain    []string
	want     []byte
	// added are the layers that it made, and has not removed.
	added    []string
	lastSeal *storage.Seal
	// rebased is the content at lastSeal, which the chain holds.
	rebased []byte
	names   int
}

func (s storageSuite) track(t *testing.T, id string, chain []string) *trackedDisk {
	d := &trackedDisk{storageSuite: s, t: t, id: id, path: s.createDisk(t, id, chain), chain: slices.Clone(chain)}
	d.want = got(os.ReadFile(d.path)).ok(t)
	return d
}

func (d *trackedDisk) newName() string {
	d.names++
	return fmt.Sprintf("%s-%d", d.id, d.names)
}

func (d *trackedDisk) write(data []byte, offset int) {
	writeAt(d.t, d.path, data, int64(offset))
	copy(d.want[offset:], data)
}

func (d *trackedDisk) seal() (*storage.Seal, []byte) {
	seal := &storage.Seal{Id: d.id, Seal: d.newName()}
	got(d.client.SealDisk(d.t.Context(), seal)).ok(d.t)
	return seal, slices.Clone(d.want)
}

// lose exports a seal for a branch that then fails.
func (d *trackedDisk) lose(seal *storage.Seal) {
	staged, _ := d.export(d.t, seal)
	require.NoError(d.t, os.RemoveAll(staged))
}

// commit makes a layer of a seal, and rebases the disk on it.
func (d *trackedDisk) commit(seal *storage.Seal, content []byte) {
	id := d.newName()
	d.addSeal(d.t, id, seal)
	d.added, d.lastSeal, d.rebased = append(d.added, id), seal, content
	d.rebase(append(d.chain, id))
}

// compact moves the disk to a chain of one new layer, and removes the layers that it added before.
func (d *trackedDisk) compact() {
	id, staged := d.newName(), got(os.MkdirTemp(d.dir, "staged-")).ok(d.t)
	require.NoError(d.t, os.WriteFile(filepath.Join(staged, string(layer.Disk)), d.rebased, 0o600))
	d.addDisk(d.t, id, staged, []layer.Extent{{Length: int64(len(d.rebased))}})
	d.rebase([]string{id})
	d.removeLayers(d.t, d.added...)
	d.added = []string{id}
}

func (d *trackedDisk) rebase(chain []string) {
	d.chain = chain
	for range 2 {
		got(d.client.RebaseDisk(d.t.Context(), &storage.RebaseRequest{Seal: d.lastSeal, Chain: chain})).ok(d.t)
	}
	child := d.newName()
	requireContent(d.t, d.rebased, d.createDisk(d.t, child, chain))
	got(d.client.ReleaseDisk(d.t.Context(), &storage.Instance{Id: child})).ok(d.t)
	requireContent(d.t, d.want, d.path)
}

// restart kills the plugin, and asks the next one for the disk.
func (d *trackedDisk) restart() {
	d.crash()
	d.path = d.createDisk(d.t, d.id, d.chain)
	requireContent(d.t, d.want, d.path)
}

func (d *trackedDisk) release() {
	got(d.client.ReleaseDisk(d.t.Context(), &storage.Instance{Id: d.id})).ok(d.t)
	d.removeLayers(d.t, d.added...)
}

func requireContent(t *testing.T, want []byte, path string) {
	t.Helper()
	content := got(os.ReadFile(path)).ok(t)
	require.Equal(t, len(want), len(content))
	for i := range want {
		if want[i] != content[i] {
			require.Failf(t, "wrong content", "byte %d of %s is %d, not %d", i, path, content[i], want[i])
		}
	}
}

func (s storageSuite) testUnalignedWrites(t *testing.T, chain []string) {
	d := s.track(t, "unaligned", chain)
	for _, span := range [][2]int{{100, 1}, {page - 1, 2}, {3*page + 512, 512}, {2*page - 7, 2*page + 14}, {6*page - 3, 3}} {
		d.write(bytes.Repeat([]byte{'u'}, span[1]), span[0])
		requireContent(t, d.want, d.path)
	}
	d.commit(d.seal())
	d.release()
}

func (s storageSuite) testRebase(t *testing.T, chain []string) {
	d := s.track(t, "rebased", chain)
	d.write(pages("1"), 0)
	seal, content := d.seal()
	d.write(pages("2"), page)
	d.commit(seal, content)
	d.commit(d.seal())
	d.commit(d.seal()) // nothing was written

	d.write(pages("lo"), 2*page)
	seal, _ = d.seal()
	d.lose(seal)
	d.write(pages("O "), 3*page)
	seal, content = d.seal()
	d.restart()
	d.commit(seal, content)
	require.Equal(t, "12lO f", letters(d.rebased))

	d.write(pages("c"), 5*page)
	d.compact()
	d.restart()
	d.commit(d.seal())
	d.release()
}

func (s storageSuite) testAgainstModel(t *testing.T) {
	const size, steps = 150 * page, 200
	random := rand.New(rand.NewPCG(1, 2))
	staged := got(os.MkdirTemp(s.dir, "staged-")).ok(t)
	require.NoError(t, os.WriteFile(filepath.Join(staged, string(layer.Disk)), bytes.Repeat([]byte{0xff}, size), 0o600))
	s.addDisk(t, "model", staged, []layer.Extent{{Offset: 10 * page, Length: 100 * page}})
	d := s.track(t, "modelled", []string{"model"})
	d.added = []string{"model"}

	write := func() {
		offset := random.IntN(size)
		length := 1 + random.IntN(min(size-offset, []int{64, 3 * page, 70 * page}[random.IntN(3)]))
		if random.IntN(2) == 0 {
			offset, length = offset/page*page, (length+page-1)/page*page
		}
		d.write(bytes.Repeat([]byte{byte(random.IntN(4) * random.IntN(64))}, length), offset) // often zeros
	}
	for range steps {
		switch choice := random.IntN(20); {
		case choice < 12:
			write()
		case choice < 15:
			seal, content := d.seal()
			write()
			d.commit(seal, content)
		case choice < 16:
			d.seal()
		case choice < 18:
			seal, _ := d.seal()
			d.lose(seal)
		case d.lastSeal != nil:
			d.compact()
		}
		requireContent(t, d.want, d.path)
	}
	d.restart()
	d.commit(d.seal())
	d.release()
}
