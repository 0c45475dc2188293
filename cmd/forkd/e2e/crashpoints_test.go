package e2e

import (
	"fmt"
	"io"
	"maps"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"sync"
	"syscall"
	"testing"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/forkd/forkd/bridge/api"
	"github.com/forkd/forkd/core/base/testenv"
)

// stage has one sandbox and one snapshot, on which each kind of move is tried again and again.
type stage struct {
	*actor
	t         *testing.T
	daemon    *daemon
	name, tag string
	stored    []string
}

func newStage(t *testing.T, d *daemon) *stage {
	d.keepAddress()
	s := &stage{actor: newActor(d.Client, "a"), t: t, daemon: d, stored: d.stored(t)}
	s.name = s.do(s.spawn(""))
	s.do(s.write(s.name))
	s.do(s.branch(s.name))
	s.tag = sortedNames(s.snapshots)[0]
	return s
}

func (s *stage) do(m move) string {
	require.NoError(s.t, s.must(m))
	return m.touches
}

// moves returns what prepares each kind of move.
func (s *stage) moves() map[string]func() move {
	pack := sync.OnceValue(func() []byte {
		stream, err := s.Pack(within(s.t), s.tag)
		require.NoError(s.t, err)
		defer stream.Close()
		content, err := io.ReadAll(stream)
		require.NoError(s.t, err)
		return content
	})
	return map[string]func() move{
		"spawn":    func() move { return s.spawn(s.tag) },
		"fork":     func() move { return s.fork(s.name) },
		"branch":   func() move { return s.branch(s.name) },
		"rollback": func() move { return s.rollback(s.name, s.tag) },
		"pause":    func() move { return s.pause(s.name) },
		"resume":   func() move { s.do(s.pause(s.name)); return s.resume(s.name) },
		"kill":     func() move { return s.kill(s.do(s.spawn(""))) },
		"compact":  func() move { return s.compact(s.tag) },
		"unpack":   func() move { return s.unpack(pack(), s.snapshots[s.tag]) },
		"delete": func() move {
			other := s.do(s.spawn(""))
			s.do(s.branch(other))
			s.do(s.kill(other))
			return s.delete(slices.DeleteFunc(sortedNames(s.snapshots), func(other string) bool { return other == s.tag })[0])
		},
	}
}

// tidy checks and removes what a move has made, and leaves the sandbox running with more to lose.
func (s *stage) tidy() {
	for _, other := range sortedNames(s.snapshots) {
		if other != s.tag {
			s.do(s.spawn(other))
			s.do(s.delete(other))
		}
	}
	for _, other := range sortedNames(s.sandboxes) {
		if other != s.name {
			s.do(s.kill(other))
		}
	}
	s.do(s.write(s.name))
	require.Len(s.t, s.daemon.vmms(), 1)
}

// tryThroughACrash starts the next daemon if the move kills this one. crashed is asked once, when either has ended.
func (s *stage) tryThroughACrash(m move, crashed func() bool, serve func() error) error {
	outcome := make(chan error, 1)
	go func() { outcome <- m.try() }()
	select {
	case <-s.daemon.exited:
	case refusal := <-outcome:
		outcome <- refusal
	}
	if crashed() {
		<-s.daemon.exited
		require.NoError(s.t, serve())
	}
	return <-outcome
}

func (s *stage) requireNothingLeft() {
	require.NoError(s.t, s.retire())
	eventually(s.t, "all is removed", func() bool { return len(s.daemon.leftovers()) == 0 && len(s.daemon.stored(s.t)) == len(s.stored) })
}

// TestDaemonIsKilledAtEachStep learns the calls that a move makes to the hypervisor and the storage, and kills the daemon after each.
// Outside `make soak` the moves share the calls that they have in common.
func TestDaemonIsKilledAtEachStep(t *testing.T) {
	testenv.Slow(t)
	testenv.NotInLab(t)
	d, _ := newFaultyDaemon(t, "layers")
	s, faults := newStage(t, d), d.faultsDir()
	moves, killedAfter := s.moves(), map[string]bool{}
	for _, what := range slices.Sorted(maps.Keys(moves)) {
		prepare := moves[what]
		m, trace := prepare(), filepath.Join(faults, traceFile)
		require.NoError(t, os.WriteFile(trace, nil, 0o600))
		require.NoError(t, m.try())
		traced, err := os.ReadFile(trace)
		require.NoError(t, err)
		require.NoError(t, os.Remove(trace))
		require.NoError(t, s.settle(m, nil))
		s.tidy()
		var crashes []string
		for _, method := range slices.Compact(slices.Sorted(strings.FieldsSeq(string(traced)))) {
			if killedAfter[method] && len(crashes) > 0 && !isSoak() {
				continue
			}
			m, armed := prepare(), filepath.Join(faults, "kill after "+method)
			require.NoError(t, os.WriteFile(armed, fmt.Append(nil, d.process.Process.Pid), 0o600))
			refusal := s.tryThroughACrash(m, func() bool { return os.Remove(armed) != nil }, func() error {
				crashes, killedAfter[method] = append(crashes, method), true
				return d.serve()
			})
			require.NoError(t, s.settle(m, refusal), "%s, killed after %s", what, method)
			s.tidy()
		}
		require.NotEmpty(t, crashes, what)
		t.Log(what, "was killed after", crashes)
	}
	s.requireNothingLeft()
}

func TestVMMFoundPausedIsCapturedAndThenResumed(t *testing.T) {
	testenv.SlowInLab(t)
	d, _ := newFaultyDaemon(t, "layers")
	w := newWitness(t, d)
	steps := []string{"PauseAndCapture", "SealDisk"}
	if !testenv.All() || testenv.InLab() {
		steps = steps[:1]
	}
	for _, step := range steps {
		w.change(t)
		before := entries(t, d.dir+"/layers")
		require.NoError(t, os.WriteFile(filepath.Join(d.faultsDir(), "kill after "+step), fmt.Append(nil, d.process.Process.Pid), 0o600))
		require.Error(t, failure(d.Branch(within(t), w.ID, api.BranchRequest{})))
		<-d.exited
		require.NoError(t, d.serve())
		require.Len(t, entries(t, d.dir+"/layers"), len(before)+1, "the capture is kept")
		w.change(t)
		w.requireTrueCopy(t)
	}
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
