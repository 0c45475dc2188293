package snapshot

import (
	"bytes"
	"context"
	"errors"
	"fmt"
	"maps"
	"math/rand/v2"
	"os"
	"path/filepath"
	"slices"
	"testing"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/forkd/forkd/core/base/testenv"
	"github.com/forkd/forkd/core/errdefs"
	"github.com/forkd/forkd/core/layer"
	"github.com/forkd/forkd/core/plugin/memory"
	"github.com/forkd/forkd/core/plugin/storage"
	"github.com/forkd/forkd/core/tenant"
	"github.com/forkd/forkd/core/vm"
	"github.com/forkd/forkd/core/vm/admission"
)

// content is the model of a machine.
type content struct{ memory, disk []byte }

func (c content) clone() content { return content{slices.Clone(c.memory), slices.Clone(c.disk)} }

// runner is an instance, with the references that a sandbox would have for it.
type runner struct {
	*vm.Instance
	head, mapped Ref
	want         content
}

type world struct {
	*rig
	t       *testing.T
	random  *rand.Rand
	tagged  map[string]content
	runners []*runner
	named   int
}

// Random writes, branches, lost branches, deletes and compactions, through the real storage backends.
func TestEveryViewMatchesTheModel(t *testing.T) {
	seeds, moves := uint64(1), 60
	if testenv.All() {
		seeds, moves = 2, 120
	}
	for _, backend := range []string{"files", "layers"} {
		for seed := range seeds {
			t.Run(fmt.Sprint(backend, " seed ", seed), func(t *testing.T) {
				w := &world{rig: newRig(t, backend, seed), t: t, random: rand.New(rand.NewPCG(seed, 0)), tagged: map[string]content{}}
				w.addBase()
				steps := []func(){w.spawn, w.write, w.write, w.write, w.branch, w.branch, w.branch, w.loseBranch, w.kill, w.delete, w.compact}
				for range moves {
					steps[w.random.IntN(len(steps))]()
					if len(w.tagged) > 0 {
						w.check(w.anyTag())
					}
				}
				for tag := range w.tagged {
					w.check(tag)
				}
				require.Greater(t, w.named, moves/8)
				w.requireAllSpaceReturns()
			})
		}
	}
}

func (w *world) ctx() context.Context { return tenant.As(w.t.Context(), tenant.Admin) }

func (w *world) anyTag() string {
	return slices.Sorted(maps.Keys(w.tagged))[w.random.IntN(len(w.tagged))]
}

func (w *world) newTag() string {
	w.named++
	return fmt.Sprint("tag", w.named)
}

func (w *world) anyRunner() *runner {
	if len(w.runners) == 0 {
		w.spawn()
	}
	return w.runners[w.random.IntN(len(w.runners))]
}

// scribble changes a few pages, often to zeros, which must hide what lies beneath.
func (w *world) scribble(data []byte) layer.Extent {
	pages := 1 + w.random.IntN(4)
	extent := layer.Extent{Offset: int64(w.random.IntN(24)) * page, Length: int64(pages) * page}
	copy(data[extent.Offset:], bytes.Repeat([]byte{byte(w.random.IntN(4))}, int(extent.Length)))
	return extent
}

func (w *world) addBase() {
	d, err := w.catalog.NewDraft(w.ctx(), Naming{Tag: "base"}, Charged)
	require.NoError(w.t, err)
	defer d.Close(w.ctx(), nil)
	base := content{make([]byte, machineBytes), make([]byte, machineBytes)}
	var extents [2][]layer.Extent
	for i, data := range [][]byte{base.memory, base.disk} {
		extents[i] = []layer.Extent{{Length: 12 * page}}
		copy(data, bytes.Repeat([]byte{9}, 12*page))
		require.NoError(w.t, layer.Create(filepath.Join(d.LayerDir(), string(layer.Parts[i])), machineBytes, func(file *os.File) error {
			_, err := file.Write(data[:12*page])
			return err
		}))
	}
	_, err = layer.Finish(d.LayerDir(), extents[0], extents[1])
	require.NoError(w.t, errors.Join(err, os.WriteFile(d.StatePath(), nil, 0o600)))
	id, err := d.AddLayer(w.ctx(), d.LayerDir())
	require.NoError(w.t, err)
	_, err = d.Publish(w.ctx(), Manifest{Layers: []string{id}, Machine: vm.Machine{MemoryMiB: 1, DiskMiB: 1}, Hypervisor: w.catalog.Platform()})
	require.NoError(w.t, err)
	w.tagged["base"] = base
}

func (w *world) start(manifest *Manifest, want content) {
	origin, err := w.catalog.Origin(w.ctx(), manifest, false, 1)
	require.NoError(w.t, err)
	reservation := w.instances.Controller.Adopt("", admission.Use{})
	defer reservation.Release()
	inst, err := w.instances.Start(w.ctx(), reservation, admission.Use{}, origin)
	require.NoError(w.t, err)
	r := &runner{Instance: inst, head: manifest.Ref(), mapped: Ref{Layers: manifest.Layers}, want: want.clone()}
	w.catalog.Retain(r.head, r.mapped)
	w.runners = append(w.runners, r)
	w.checkRunner(r)
}

func (w *world) checkRunner(r *runner) {
	vm := w.vmm.get(r.ID)
	disk, err := os.ReadFile(vm.disk)
	require.NoError(w.t, err)
	require.True(w.t, bytes.Equal(r.want.memory, vm.memory), "a VM's memory differs")
	require.True(w.t, bytes.Equal(r.want.disk, disk), "a VM's disk differs")
}

func (w *world) spawn() {
	tag := w.anyTag()
	manifest, err := w.catalog.Acquire(w.ctx(), tag)
	require.NoError(w.t, err)
	defer w.catalog.Release(w.ctx(), manifest.Ref())
	w.start(manifest, w.tagged[tag])
}

func (w *world) write() {
	r := w.anyRunner()
	vm := w.vmm.get(r.ID)
	vm.write(w.scribble(r.want.memory), r.want.memory)
	changed := w.scribble(r.want.disk)
	disk, err := os.OpenFile(vm.disk, os.O_WRONLY, 0)
	require.NoError(w.t, err)
	_, err = disk.WriteAt(r.want.disk[changed.Offset:changed.End()], changed.Offset)
	require.NoError(w.t, errors.Join(err, disk.Close()))
}

func (w *world) begin(r *runner, options BranchOptions) (*Branch, *vm.Capture) {
	w.write()
	b, err := w.catalog.NewBranch(w.ctx(), r.head.Snapshot, options)
	require.NoError(w.t, err)
	capture, err := r.Capture(w.ctx(), b.CaptureOptions())
	require.NoError(w.t, err)
	return b, capture
}

// branch makes a named snapshot, or forks through an unnamed one.
func (w *world) branch() {
	r, options := w.anyRunner(), BranchOptions{Full: w.random.IntN(8) == 0}
	if w.random.IntN(3) > 0 {
		options.Tag = w.newTag()
	}
	b, capture := w.begin(r, options)
	defer b.Close(w.ctx(), nil)
	manifest, err := b.Commit(w.ctx(), capture)
	require.NoError(w.t, err)
	require.NoError(w.t, capture.Committed(w.ctx(), manifest.Layers))
	w.catalog.Release(w.ctx(), r.head)
	if r.head = manifest.Ref(); options.Tag == "" {
		w.start(manifest, r.want)
	} else {
		w.tagged[options.Tag] = r.want.clone()
	}
}

// loseBranch drops a capture, at once or after it has been committed.
func (w *world) loseBranch() {
	b, capture := w.begin(w.anyRunner(), BranchOptions{})
	defer b.Close(w.ctx(), nil)
	if w.random.IntN(2) == 0 {
		manifest, err := b.Commit(w.ctx(), capture)
		require.NoError(w.t, err)
		w.catalog.Release(w.ctx(), manifest.Ref())
	}
}

func (w *world) kill() {
	r := w.anyRunner()
	w.checkRunner(r)
	require.NoError(w.t, r.Destroy(w.ctx(), errors.New("killed")))
	w.catalog.Release(w.ctx(), r.head, r.mapped)
	w.runners = slices.DeleteFunc(w.runners, func(other *runner) bool { return other == r })
}

func (w *world) delete() {
	tag, how := w.anyTag(), Descendants(w.random.IntN(3))
	doomed := []string{tag}
	for other := range w.tagged {
		detail, err := w.catalog.Detail(w.ctx(), other)
		require.NoError(w.t, err)
		if how != Keep && slices.Contains(detail.Ancestors, tag) {
			doomed = append(doomed, other)
		}
	}
	if how == Refuse && len(doomed) > 1 {
		require.ErrorIs(w.t, w.catalog.Delete(w.ctx(), tag, how), errdefs.Conflict)
	} else if len(doomed) < len(w.tagged) {
		require.NoError(w.t, w.catalog.Delete(w.ctx(), tag, how))
		maps.DeleteFunc(w.tagged, func(tag string, _ content) bool { return slices.Contains(doomed, tag) })
	}
	require.Len(w.t, w.catalog.List(w.ctx(), nil), len(w.tagged))
}

func (w *world) compact() {
	tag, to := w.anyTag(), w.newTag()
	_, err := w.catalog.Compact(w.ctx(), tag, to)
	require.NoError(w.t, err)
	w.tagged[to] = w.tagged[tag]
}

// check reads a snapshot in every form that storage offers.
func (w *world) check(tag string) {
	manifest, err := w.catalog.Acquire(w.ctx(), tag)
	require.NoError(w.t, err)
	defer w.catalog.Release(w.ctx(), manifest.Ref())
	for _, request := range []*storage.ViewMemoryRequest{{}, {File: true, MaxPatchBytes: machineBytes}, {File: true}} {
		request.Chain = manifest.Layers
		view, err := w.catalog.layers.client.ViewMemory(w.ctx(), request)
		require.NoError(w.t, err)
		found, err := readMemory(view.GetFile(), memory.DecodePieces(append(view.GetPieces(), view.GetPatches()...)))
		require.NoError(w.t, err)
		require.True(w.t, bytes.Equal(w.tagged[tag].memory, found), "the memory of %s differs as %v", tag, request)
	}
	w.start(manifest, w.tagged[tag])
	probe := w.runners[len(w.runners)-1]
	w.runners = w.runners[:len(w.runners)-1]
	require.NoError(w.t, probe.Destroy(w.ctx(), errors.New("checked")))
	w.catalog.Release(w.ctx(), probe.head, probe.mapped)
}

func (w *world) requireAllSpaceReturns() {
	require.Eventually(w.t, func() bool {
		return !slices.ContainsFunc(w.catalog.List(w.ctx(), nil), func(s Summary) bool { return w.catalog.isTooDeep(s.Manifest) })
	}, time.Minute, time.Millisecond)
	for len(w.runners) > 0 {
		w.kill()
	}
	for tag := range w.tagged {
		require.NoError(w.t, w.catalog.Delete(w.ctx(), tag, Keep))
	}
	w.catalog.Close()
	left, err := w.catalog.layers.client.List(w.ctx(), &storage.ListRequest{})
	require.NoError(w.t, err)
	require.Empty(w.t, append(left.GetLayers(), left.GetDisks()...))
	directories, err := os.ReadDir(w.catalog.Dir)
	require.NoError(w.t, err)
	require.Empty(w.t, directories)
}
