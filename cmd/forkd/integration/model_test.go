package integration

import (
	"flag"
	"fmt"
	"maps"
	"math/rand/v2"
	"slices"
	"strings"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/forkd/forkd/bridge/api"
	"github.com/forkd/forkd/bridge/client"
	"github.com/forkd/forkd/cmd/forkd/internal/daemontest"
	"github.com/forkd/forkd/core/config"
	"github.com/forkd/forkd/core/engine/enginetest"
	"github.com/forkd/forkd/core/errdefs"
)

var modelSeeds = flag.Int("seeds", 4, "how many seeds the model test runs")

const (
	modelWorkers, modelSteps = 4, 60
	modelQuota               = 8
	// One call of a backend in so many fails.
	faultOdds   = 40
	modelFaults = restoreSteps + captureSteps + "Hypervisor.Boot Hypervisor.PauseAndCapture Storage.LocateLayers Storage.PersistLayers Storage.ViewMemory " +
		"Storage.RebaseDisk Hypervisor.Resume Hypervisor.Stop Memory.Release Network.Release Storage.ReleaseDisk Storage.RemoveLayer"
	// outageCalls is more than core tries to resume a guest.
	outageCalls = 8
	undefined   = "NameError: name 'x' is not defined"
)

// belief is what a guest may hold. After a write whose reply was an error, that is the old value or the new one.
type belief struct {
	file, variable []string
	// disk is what the file may be after a crash.
	disk []string
}

func (b belief) clone() *belief {
	return &belief{slices.Clone(b.file), slices.Clone(b.variable), slices.Clone(b.disk)}
}

// worker changes the content of its own sandboxes, one call at a time, and meddles with the others' in ways that must change none.
type worker struct {
	t         *testing.T
	daemon    *daemon
	user      *caller
	random    *rand.Rand
	sandboxes map[string]*belief
	snapshots map[string]*belief
	log       []string

	lostResumes *atomic.Int64
}

// A seed fixes each worker's random numbers, but not how the workers interleave.
func TestConcurrentCallsAgreeWithAModelWhileBackendsFail(t *testing.T) {
	t.Parallel()
	for seed := range uint64(*modelSeeds) {
		t.Run(fmt.Sprint("seed ", seed), func(t *testing.T) {
			run(t, func(t *testing.T, d *daemon) { runModel(t, d, seed) },
				daemontest.WithConfig(func(c *config.Config) { c.CompactDepth, c.PoolSize, c.SpareVMMs = 3, int(seed%3)-1, int(seed%4) }),
				func(d *daemon) { d.Hypervisor.CapturesWithPause = seed%2 == 0 })
		})
	}
}

// injectAtRandom also has Resume fail for long stretches, and counts those failures.
func injectAtRandom(d *daemon, dice *rand.Rand, lostResumes *atomic.Int64) {
	for method := range strings.FieldsSeq(modelFaults) {
		for _, after := range []bool{false, true} {
			d.Inject(enginetest.Fault{Method: method, After: after, When: func() bool { return dice.IntN(2*faultOdds) == 0 }})
		}
	}
	d.Inject(enginetest.Fault{Method: "Hypervisor.Resume", When: func() bool {
		return (lostResumes.Load()%outageCalls != 0 || dice.IntN(faultOdds) == 0) && lostResumes.Add(1) > 0
	}})
	// Delays let other calls in between the steps of one. Core holds no mutex across these, which would stop the bubble's clock.
	for _, method := range []string{"Hypervisor.Load", "Hypervisor.Boot", "Hypervisor.Capture", "Hypervisor.Stop", "Storage.ExportSeal"} {
		d.Inject(enginetest.Fault{Method: method, Delay: 50 * time.Millisecond, When: func() bool { return dice.IntN(4) == 0 }})
	}
}

func runModel(t *testing.T, d *daemon, seed uint64) {
	var lostResumes atomic.Int64
	user := d.NewTenant("modelled", api.Quota{MaxSandboxes: new(modelQuota)})
	workers := make([]*worker, modelWorkers)
	for i := range workers {
		workers[i] = &worker{
			t: t, daemon: d, user: user, lostResumes: &lostResumes, random: rand.New(rand.NewPCG(seed, uint64(i))),
			sandboxes: map[string]*belief{}, snapshots: map[string]*belief{base: {[]string{""}, []string{undefined}, []string{""}}},
		}
	}
	dice := rand.New(rand.NewPCG(seed, modelWorkers))
	for range 2 {
		injectAtRandom(d, dice, &lostResumes)
		var working sync.WaitGroup
		for _, w := range workers {
			working.Go(func() {
				for i := 0; i < modelSteps/2 && !t.Failed(); i++ {
					w.step()
				}
			})
		}
		working.Wait()
		d.ClearFaults()
		checkInvariants(t, d, user, workers)
		if seed%4 < 2 { // a restart would hide a leak, so some seeds have none
			d.RestartDaemon()
		}
	}
	for _, w := range workers {
		w.finish()
	}
	d.Eventually(func(c *assert.CollectT) {
		now := usage(t, user)
		assert.Equal(c, api.Usage{DiskBytes: now.DiskBytes}, now)
	})
}

func checkInvariants(t *testing.T, d *daemon, user *caller, workers []*worker) {
	var believed []string
	for _, w := range workers {
		believed = slices.AppendSeq(believed, maps.Keys(w.sandboxes))
	}
	d.Eventually(func(c *assert.CollectT) {
		var ids []string
		running := 0
		for _, b := range listed(t, user) {
			if ids = append(ids, b.ID); b.State() == "running" {
				running++
				assert.True(c, b.VM() != nil && b.VM().Running() && b.VM().Egress() != nil, "%s is listed as running", b.ID)
			}
		}
		assert.ElementsMatch(c, believed, ids)
		assert.Equal(c, running, usage(t, user).Sandboxes)
		assert.LessOrEqual(c, running, modelQuota)
		assert.LessOrEqual(c, len(d.VMs()), running+max(0, d.Config.PoolSize))
	})
}

func (w *worker) pick(among map[string]*belief) string {
	return slices.Sorted(maps.Keys(among))[w.random.IntN(len(among))]
}

// note reports whether a call succeeded. An error must be one that the test has brought about.
func (w *worker) note(what string, err error) bool {
	w.log = append(w.log, fmt.Sprint(what, ": ", err))
	// A call in flight waits while another worker has its sandbox paused, and may be late for that.
	if err != nil && !strings.Contains(err.Error(), enginetest.ErrInjected.Error()) && !strings.Contains(err.Error(), "late with its answer") {
		assert.Contains(w.t, []errdefs.Class{errdefs.OverQuota, errdefs.Conflict, errdefs.NotFound, errdefs.RolledBack}, errdefs.ClassOf(err), w.story())
	}
	return err == nil
}

func (w *worker) story() string { return strings.Join(w.log, "\n") }

func (w *worker) step() {
	if len(w.sandboxes) == 0 {
		w.spawn("")
		return
	}
	actions := []func(id string){
		w.spawn, w.write, w.write, w.write, w.read, w.read, w.read, w.fork, w.branch, w.rollBack, w.restart, w.crash, w.kill, w.kill, w.meddle, w.meddle, w.meddle,
	}
	actions[w.random.IntN(len(actions))](w.pick(w.sandboxes))
}

func (w *worker) adopt(what string, from *belief, children []api.Sandbox, err error) {
	w.note(what, err)
	for _, child := range children {
		w.sandboxes[child.ID] = from.clone()
	}
}

func (w *worker) spawn(string) {
	tag := w.pick(w.snapshots)
	children, err := w.user.Spawn(w.t.Context(), api.SpawnRequest{SnapshotTag: tag})
	w.adopt("spawn "+tag, w.snapshots[tag], children, err)
}

func (w *worker) fork(id string) {
	children, err := w.user.Fork(w.t.Context(), id, api.ChildOptions{N: new(1 + w.random.IntN(2))})
	w.adopt("fork "+id, w.sandboxes[id], children, err)
}

func (w *worker) branch(id string) {
	if saved, err := w.user.Branch(w.t.Context(), id, api.BranchRequest{Tag: fmt.Sprint("t", w.random.Uint64())}); w.note("branch "+id+" "+saved.Tag, err) {
		w.snapshots[saved.Tag] = w.sandboxes[id].clone()
	}
}

func (w *worker) write(id string) {
	b, value, sync := w.sandboxes[id], fmt.Sprint(w.random.IntN(1e9)), w.random.IntN(2) == 0
	script := "printf " + value + " >/file"
	if sync {
		script += "; sync"
	}
	b.file, b.disk, b.variable = append(b.file, value), append(b.disk, value), append(b.variable, value)
	if w.note(script+" in "+id, failure(w.user.Exec(w.t.Context(), id, api.ExecRequest{Args: api.Shell(script)}))) {
		if b.file = []string{value}; sync {
			b.disk = []string{value}
		}
	}
	if w.note("set x in "+id, failure(w.user.Eval(w.t.Context(), id, api.EvalRequest{Code: "x = " + value}))) {
		b.variable = []string{value}
	}
}

func (w *worker) read(id string) { w.tryRead(id) }

func (w *worker) tryRead(id string) bool {
	b := w.sandboxes[id]
	file, err := w.user.Exec(w.t.Context(), id, api.ExecRequest{Args: []string{"cat", "/file"}})
	if !w.note("read the file of "+id, err) {
		return false
	}
	assert.Contains(w.t, b.file, file.Stdout, w.story())
	b.file = []string{file.Stdout}
	variable, err := w.user.Eval(w.t.Context(), id, api.EvalRequest{Code: "x"})
	if w.note("read x of "+id, err) {
		found := text(variable.Result) + text(variable.Error)
		assert.Contains(w.t, b.variable, found, w.story())
		b.variable = []string{found}
	}
	return err == nil
}

func (w *worker) describe(id string) api.Sandbox {
	described, err := w.user.Sandbox(w.t.Context(), id)
	assert.NoError(w.t, err, w.story())
	return described
}

// replaced goes by the epoch, since a call may fail after it has put a new guest in place.
func (w *worker) replaced(what, id string, call func() error) bool {
	before := w.describe(id).Epoch
	succeeded, changed := w.note(what, call()), w.describe(id).Epoch != before
	assert.True(w.t, changed || !succeeded, w.story())
	return changed
}

func (w *worker) rollBack(id string) {
	tag := w.pick(w.snapshots)
	if w.replaced("roll "+id+" back to "+tag, id, func() error { return failure(w.user.Rollback(w.t.Context(), id, tag)) }) {
		w.sandboxes[id] = w.snapshots[tag].clone()
	}
}

func (w *worker) restart(id string) {
	b, lost, failed := w.sandboxes[id], w.lostResumes.Load(), w.describe(id).State == "failed"
	if w.replaced("restart "+id, id, func() error { return failure(w.user.Restart(w.t.Context(), id)) }) {
		// A guest that cannot be resumed fails as one that crashes does.
		if b.variable = []string{undefined}; failed || w.lostResumes.Load() != lost {
			b.file = append(b.file, b.disk...)
		}
	}
}

// crash may come too late, when another worker has just paused the sandbox.
func (w *worker) crash(id string) {
	if pid := w.describe(id).Pid; pid != nil {
		if vm := w.daemon.VM(*pid); vm != nil {
			w.note("crash "+id, nil)
			vm.Kill(enginetest.ErrInjected.Error())
			b := w.sandboxes[id]
			b.file = append(b.file, b.disk...)
		}
	}
}

func (w *worker) kill(id string) {
	killed := w.note("kill "+id, w.user.Kill(w.t.Context(), id))
	if _, err := w.user.Sandbox(w.t.Context(), id); killed || err != nil {
		assert.ErrorIs(w.t, err, errdefs.NotFound, w.story())
		delete(w.sandboxes, id)
	}
}

func (w *worker) meddle(string) {
	ctx := w.t.Context()
	all, err := w.user.Sandboxes(ctx)
	if !assert.NoError(w.t, err) || !assert.NotEmpty(w.t, all) {
		return
	}
	switch id := all[w.random.IntN(len(all))].ID; w.random.IntN(4) {
	case 0, 1:
		w.note("pause "+id, failure(w.user.Pause(ctx, id)))
	case 2:
		w.note("ping "+id, failure(w.user.Ping(ctx, id)))
	default:
		if saved, err := w.user.Branch(ctx, id, api.BranchRequest{}); w.note("branch "+id, err) {
			w.note("delete "+saved.Tag, w.user.DeleteSnapshot(ctx, saved.Tag, client.DeleteOptions{Force: true}))
		}
	}
}

// finish reads every sandbox and snapshot with no fault in the way, and kills the sandboxes.
func (w *worker) finish() {
	require.NoError(w.t, failure(w.daemon.UpdateTenant(w.t.Context(), "modelled", api.TenantPatch{Unlimited: []string{"max_sandboxes"}})))
	for tag, b := range w.snapshots {
		w.sandboxes[w.user.StartFrom(tag).ID] = b
	}
	for id := range w.sandboxes {
		if w.describe(id).State == "failed" {
			w.restart(id)
		}
		assert.True(w.t, w.tryRead(id), w.story())
		w.kill(id)
	}
}
