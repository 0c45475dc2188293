package conformance

import (
	"bytes"
	"errors"
	"fmt"
	"math/rand/v2"
	"os"
	"path/filepath"
	"slices"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/forkd/forkd/core/errdefs"
	"github.com/forkd/forkd/core/layer"
	"github.com/forkd/forkd/core/plugin/memory"
	"github.com/forkd/forkd/core/plugin/storage"
)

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

func (s storageSuite) testDiscard(t *testing.T, chain []string) {
	d, ctx := s.track(t, "discarded", chain), t.Context()
	defer d.release()
	d.write(pages("12345"), 0)
	stored, err := s.client.BeginDiscard(ctx, &storage.Instance{Id: d.id})
	if errors.Is(err, errdefs.Unsupported) {
		return
	}
	require.NoError(t, err)
	require.Equal(t, []layer.Extent{{Length: 5 * page}}, memory.DecodeExtents(stored.GetExtents()))
	d.write(pages("N"), page)
	for range 2 {
		got(s.client.Discard(ctx, &storage.DiscardRequest{Id: d.id, Extents: memory.EncodeExtents([]layer.Extent{{Length: 4*page + 1}})})).ok(t)
	}
	d.write(pages("L"), 3*page)
	seal, _ := d.seal()
	staged, extents := s.export(t, seal)
	require.Equal(t, []layer.Extent{{Offset: page, Length: page}, {Offset: 3 * page, Length: 2 * page}}, extents)
	for _, path := range []string{d.path, filepath.Join(staged, string(layer.Disk))} {
		require.Regexp(t, "^.N.L5", readPages(t, path))
	}
	require.NoError(t, os.RemoveAll(staged))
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
