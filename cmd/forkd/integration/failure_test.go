package integration

import (
	"context"
	"fmt"
	"runtime"
	"strings"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/forkd/forkd/bridge/api"
	"github.com/forkd/forkd/core/engine/enginetest"
	"github.com/forkd/forkd/core/errdefs"
)

var errFull = errdefs.DiskFull.Errorf("injected: no space left on device")

// failEach fails one call of each method, first before it acts and then after.
func failEach(t *testing.T, d *daemon, methods string, attempt func(fault string)) {
	t.Helper()
	for method := range strings.FieldsSeq(methods) {
		for _, after := range []bool{false, true} {
			fault := fmt.Sprintf("%s, having acted: %t", method, after)
			injection := d.Inject(enginetest.Fault{Method: method, After: after, Times: 1, Err: errFull})
			attempt(fault)
			select {
			case <-injection.Reached:
			default:
				t.Fatalf("%s was not called", method)
			}
		}
	}
}

const (
	startSteps   = "Network.Prepare Hypervisor.Launch Storage.CreateDisk Network.Bind "
	restoreSteps = startSteps + "Memory.Prepare Hypervisor.Load "
	captureSteps = "Hypervisor.PrepareCapture Hypervisor.Pause Storage.SealDisk Hypervisor.Capture Hypervisor.FinishCapture " +
		"Storage.ExportSeal Storage.AddLayer "
)

// witness is a sandbox that changes its memory and its disk around each attempt on it.
type witness struct {
	box
	whole string
}

func (w *witness) change(t *testing.T) {
	t.Helper()
	w.whole += "x"
	live(t, w.box, "x", w.whole)
	// A file that grows moves onto pages that the last capture did not have.
	w.Sh("noise 3000 >>/noise")
}

func (w *witness) requireTrueCopy(t *testing.T) {
	t.Helper()
	child := w.Fork()
	live(t, child, "", w.whole)
	require.Equal(t, w.Sh("cat /noise"), child.Sh("cat /noise"))
	child.Kill()
}

func TestAChangeThatFailsAtAnyStepLeavesTheSandboxAsItWas(t *testing.T) {
	type change func(ctx context.Context, d *daemon, id string) error
	attempts := func(steps string, call change) func(*testing.T, *daemon) {
		return func(t *testing.T, d *daemon) {
			w := &witness{box: founder(d.Caller)}
			w.change(t)
			failEach(t, d, steps, func(fault string) {
				require.ErrorIs(t, call(t.Context(), d, w.ID), errdefs.DiskFull, fault)
				advance(time.Second)
				require.Equal(t, []string{base}, tags(t, d.Caller), fault)
				require.Len(t, listed(t, d.Caller), 1, fault)
				require.True(t, w.VM().Running(), fault)
				require.Equal(t, enginetest.Holdings{VMMs: 1, Sources: 1, Disks: 1, Links: 1, Directories: 1, Layers: d.Holdings().Layers}, d.Holdings(), fault)
				w.change(t)
				w.requireTrueCopy(t)
				w.change(t)
			})
			w.Kill()
			requireOnlyBase(t, d)
		}
	}
	runEach(t, map[string]func(*testing.T, *daemon){
		"branch": attempts(captureSteps+"Storage.LocateLayers Storage.PersistLayers", func(ctx context.Context, d *daemon, id string) error {
			return failure(d.Branch(ctx, id, api.BranchRequest{}))
		}),
		"fork": attempts(captureSteps+restoreSteps, func(ctx context.Context, d *daemon, id string) error {
			return failure(d.Fork(ctx, id, api.ChildOptions{N: new(2)}))
		}),
		"pause":    attempts(captureSteps, func(ctx context.Context, d *daemon, id string) error { return failure(d.Pause(ctx, id)) }),
		"rollback": attempts(restoreSteps, func(ctx context.Context, d *daemon, id string) error { return failure(d.Rollback(ctx, id, base)) }),
		"restart":  attempts(startSteps+"Hypervisor.Boot", func(ctx context.Context, d *daemon, id string) error { return failure(d.Restart(ctx, id)) }),
	})
}

func TestFailures(t *testing.T) {
	runEach(t, map[string]func(*testing.T, *daemon){
		"a branch succeeds though a resume or a rebase fails once": func(t *testing.T, d *daemon) {
			w := &witness{box: founder(d.Caller)}
			failEach(t, d, "Hypervisor.Resume Storage.RebaseDisk", func(string) {
				w.change(t)
				live(t, d.StartFrom(w.Branch("").Tag), "", w.whole)
				w.change(t)
				w.requireTrueCopy(t)
			})
		},
		"a resume that fails leaves the sandbox paused": func(t *testing.T, d *daemon) {
			w := &witness{box: founder(d.Caller)}
			w.change(t)
			w.Pause()
			failEach(t, d, restoreSteps, func(fault string) {
				require.ErrorIs(t, failure(d.Resume(t.Context(), w.ID)), errdefs.DiskFull, fault)
				require.Equal(t, "paused", w.State(), fault)
				require.Zero(t, usage(t, d.Caller).Sandboxes, fault)
			})
			w.change(t)
		},
		"a spawn gives all its children or none": func(t *testing.T, d *daemon) {
			// The larger batch fails among those that were prepared ahead, with others not started yet.
			for _, count := range []int{6, 2*runtime.GOMAXPROCS(0) + 20} {
				for method := range strings.FieldsSeq(restoreSteps) {
					broken := d.Inject(enginetest.Fault{Method: method, Skip: max(3, count-15)})
					require.ErrorContains(t, failure(spawn(t, d.Caller, api.ChildOptions{N: &count})), enginetest.ErrInjected.Error(), method)
					broken.Clear()
					require.Empty(t, listed(t, d.Caller), method)
					requireOnlyBase(t, d)
				}
			}
		},
		"a branch that fails in the background is listed, and its tag can be used again": func(t *testing.T, d *daemon) {
			b := founder(d.Caller)
			live(t, b, "a", "a")
			d.FailNext("Storage.PersistLayers")
			require.NoError(t, failure(d.Branch(t.Context(), b.ID, api.BranchRequest{Tag: "later", Wait: new(false)})))
			advance(time.Second)
			assert.Contains(t, send(d.Caller, "GET /v1/snapshots", "").Body, `"status":"failed"`)
			b.Branch("later")
			live(t, d.StartFrom("later"), "", "a")
		},
		"a link that is lost is opened again under its present policy": func(t *testing.T, d *daemon) {
			b := d.Start()
			b.Update(api.SandboxPatch{Network: &api.Network{Allow: []string{"a.test"}}})
			d.FailNext("Network.Bind")
			b.VM().CloseLink()
			advance(5 * time.Second)
			assert.Equal(t, []string{"a.test"}, b.VM().Egress().GetPolicy().GetAllow())
		},
		"a change of policy that fails leaves the old one in force": func(t *testing.T, d *daemon) {
			b := d.Start(api.ChildOptions{Network: &api.Network{Allow: []string{"a.test"}}})
			failEach(t, d, "Network.SetPolicy", func(fault string) {
				require.Error(t, failure(d.Update(t.Context(), b.ID, api.SandboxPatch{Network: &api.Network{Allow: []string{"b.test"}}})), fault)
				assert.Equal(t, []string{"a.test"}, b.VM().Egress().GetPolicy().GetAllow(), fault)
				assert.Equal(t, b.Network, b.Info().Network, fault)
			})
		},
		"a guest that says nothing fails its own calls alone": func(t *testing.T, d *daemon) {
			silent, other := d.Start(), d.Start()
			silent.VM().SetHung(true)
			pinged := begin(func() (api.Pong, error) { return d.Ping(t.Context(), silent.ID) })
			assert.Equal(t, "2", other.Fork().Eval("1 + 1"))
			require.ErrorIs(t, (<-pinged).err, errdefs.Unavailable)
			silent.VM().SetHung(false)
			assert.Equal(t, "2", silent.Eval("1 + 1"))
		},
		"a command outlasts a broken channel, and is not run again by a new agent": func(t *testing.T, d *daemon) {
			b := d.Start()
			ended := beginScript(t, d.Caller, b, "echo once >>/ran; sleep 5; cat /ran")
			b.VM().BreakChannel()
			assert.Equal(t, "once\n", (<-ended).value.Stdout)
			ended = beginScript(t, d.Caller, b, "echo again >>/ran; sleep 5")
			b.VM().RestartAgent()
			require.ErrorIs(t, (<-ended).err, errdefs.Unavailable)
			assert.Equal(t, "once\nagain", b.Sh("cat /ran"))
		},
	})
}

func TestADeathFailsTheSandboxWithItsReasonAndLosesNoFile(t *testing.T) {
	cases := map[string]func(*testing.T, *daemon){}
	for name, die := range map[string]func(*enginetest.VM, string){
		"the VMM": (*enginetest.VM).Kill, "the memory's helper": (*enginetest.VM).LoseMemory, "the disk's helper": (*enginetest.VM).LoseDisk,
	} {
		cases[name] = func(t *testing.T, d *daemon) {
			b := d.Start()
			b.Sh("echo kept >/file; sync")
			ended := beginScript(t, d.Caller, b, "sleep infinity")
			die(b.VM(), "its last words")
			require.ErrorContains(t, (<-ended).err, "its last words")
			advance(0)
			now := b.Info()
			assert.Equal(t, []any{"failed", (*int)(nil)}, []any{now.State, now.Pid})
			assert.Contains(t, text(now.Reason), "its last words")
			assert.Empty(t, d.VMs())
			d.RestartDaemon()
			b.Restart()
			assert.Equal(t, "kept", b.Sh("cat /file"))
		}
	}
	runEach(t, cases)
}
