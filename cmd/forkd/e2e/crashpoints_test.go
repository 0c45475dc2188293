package e2e

import (
	"fmt"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"syscall"
	"testing"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/forkd/forkd/bridge/api"
	"github.com/forkd/forkd/core/testenv"
)

// TestDaemonIsKilledAtEachStep learns the calls that a move makes to the hypervisor and the storage, and kills the daemon after each.
func TestDaemonIsKilledAtEachStep(t *testing.T) {
	testenv.Slow(t)
	testenv.NotInLab(t)
	d, _ := newFaultyDaemon(t, "layers")
	d.keepAddress()
	faults, stored := d.faultsDir(), d.stored(t)
	a := newActor(d.Client, "a")
	do := func(m move) string {
		require.NoError(t, a.must(m))
		return m.touches
	}
	name := do(a.spawn(""))
	do(a.write(name))
	do(a.branch(name))
	tag := sortedNames(a.snapshots)[0]

	for what, prepare := range map[string]func() move{
		"spawn":    func() move { return a.spawn(tag) },
		"fork":     func() move { return a.fork(name) },
		"branch":   func() move { return a.branch(name) },
		"rollback": func() move { return a.rollback(name, tag) },
		"pause":    func() move { return a.pause(name) },
		"resume":   func() move { do(a.pause(name)); return a.resume(name) },
		"kill":     func() move { return a.kill(do(a.fork(name))) },
		"compact":  func() move { return a.compact(tag) },
		"delete": func() move {
			other := do(a.spawn(""))
			do(a.branch(other))
			do(a.kill(other))
			return a.delete(slices.DeleteFunc(sortedNames(a.snapshots), func(other string) bool { return other == tag })[0])
		},
	} {
		tidy := func() {
			for _, other := range sortedNames(a.snapshots) {
				if other != tag {
					do(a.spawn(other))
					do(a.delete(other))
				}
			}
			for _, other := range sortedNames(a.sandboxes) {
				if other != name {
					do(a.kill(other))
				}
			}
			do(a.write(name))
			require.Len(t, d.vmms(), 1)
		}
		m, trace := prepare(), filepath.Join(faults, traceFile)
		require.NoError(t, os.WriteFile(trace, nil, 0o600))
		require.NoError(t, m.try())
		traced, err := os.ReadFile(trace)
		require.NoError(t, err)
		require.NoError(t, os.Remove(trace))
		require.NoError(t, a.settle(m, nil))
		tidy()
		var crashes []string
		for _, method := range slices.Compact(slices.Sorted(strings.FieldsSeq(string(traced)))) {
			m, armed := prepare(), filepath.Join(faults, "kill after "+method)
			require.NoError(t, os.WriteFile(armed, fmt.Append(nil, d.process.Process.Pid), 0o600))
			outcome := make(chan error, 1)
			go func() { outcome <- m.try() }()
			select {
			case <-d.exited:
			case refusal := <-outcome:
				outcome <- refusal
			}
			if os.Remove(armed) != nil {
				<-d.exited
				require.NoError(t, d.serve())
				crashes = append(crashes, method)
			}
			require.NoError(t, a.settle(m, <-outcome), "%s, killed after %s", what, method)
			tidy()
		}
		require.NotEmpty(t, crashes, what)
		t.Log(what, "was killed after", crashes)
	}
	require.NoError(t, a.retire())
	eventually(t, "all is removed", func() bool { return len(d.leftovers()) == 0 && len(d.stored(t)) == len(stored) })
}

func TestHypervisorKilledWhileAVMMStartsLeavesNoStray(t *testing.T) {
	testenv.SlowInLab(t)
	d := newDaemon(t, "FORKD_NETWORK=none")
	for range 3 {
		d.one(t).kill(t) // so that the plugin runs
		plugins := d.plugins()
		hypervisor := plugins[slices.IndexFunc(plugins, func(pid int) bool { return strings.Contains(procText(t, pid, "cmdline"), "hypervisor") })]
		outcome := make(chan error, 1)
		go func() { outcome <- failure(d.Spawn(within(t), api.SpawnRequest{SnapshotTag: "python"})) }()
		for len(d.vmms()) == 0 && len(outcome) == 0 {
			time.Sleep(time.Millisecond)
		}
		require.NoError(t, syscall.Kill(hypervisor, syscall.SIGKILL))
		t.Log("the spawn's error:", <-outcome)
		listed, err := d.Sandboxes(within(t))
		require.NoError(t, err)
		require.Len(t, d.vmms(), len(listed))
		for _, b := range d.own(t, listed, nil) {
			require.Equal(t, "2", b.eval(t, "1 + 1"))
			b.kill(t)
		}
	}
}
