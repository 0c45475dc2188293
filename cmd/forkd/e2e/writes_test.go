package e2e

import (
	"fmt"
	"os"
	"slices"
	"strings"
	"syscall"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/forkd/forkd/core/base/testenv"
	"github.com/forkd/forkd/core/errdefs"
)

// writePoint is the nth of a move's calls that have this description.
type writePoint struct {
	call string
	nth  int
}

// repeats is how many of a move's equal calls are points of their own. A file is written in hundreds.
const repeats = 2

func (p *trap) record(during func()) (points []writePoint) {
	seen := map[string]int{}
	p.set(func(call string) syscall.Errno {
		// A tree is removed by one function, whose first failure stands for all.
		if seen[call]++; seen[call] <= repeats && (!strings.HasPrefix(call, "remove") || (seen[call] == 1 && !strings.Contains(call, "instances/*/"))) {
			points = append(points, writePoint{call, seen[call]})
		}
		return 0
	})
	defer p.set(nil)
	during()
	return points
}

// arm has the point and every later call go to fail, until disarm, which reports whether the point was reached.
func (p *trap) arm(point writePoint, fail func(call string, first bool) syscall.Errno) (disarm func() bool) {
	seen, reached := 0, false
	p.set(func(call string) syscall.Errno {
		if call == point.call {
			seen++
		}
		if seen < point.nth {
			return 0
		}
		defer func() { reached = true }()
		return fail(call, !reached)
	})
	return func() bool {
		p.set(nil)
		return reached
	}
}

func failOnce(_ string, first bool) syscall.Errno {
	if first {
		return syscall.EIO
	}
	return 0
}

func fillDisk(call string, _ bool) syscall.Errno {
	if strings.HasPrefix(call, "remove") {
		return 0
	}
	return syscall.ENOSPC
}

// isDurableStep is true just before and just after each change that makes something exist or not.
func isDurableStep(call string) bool {
	verb, path, _ := strings.Cut(call, " ")
	return (verb == "fsync" || verb == "rename" || verb == "remove") && slices.Contains([]string{"store.db", "snapshots/*", "snapshots/*/manifest.json", "layers", "layers/*"}, path)
}

// attempt is a fault at a point: "EIO", "ENOSPC" or "kill".
type attempt struct {
	point writePoint
	fault string
}

// attemptsAt has each fault at every point where it can strike in `make soak`, and otherwise at a few that are evenly spread.
func attemptsAt(points []writePoint) (attempts []attempt) {
	for _, kind := range []struct {
		fault   string
		few     int
		strikes func(call string) bool
	}{
		{"EIO", 2, func(string) bool { return true }},
		{"ENOSPC", 2, func(call string) bool { return fillDisk(call, true) != 0 }},
		{"kill", 1, isDurableStep},
	} {
		open := slices.DeleteFunc(slices.Clone(points), func(point writePoint) bool { return !kind.strikes(point.call) })
		count := soakOr(len(open), min(kind.few, len(open)))
		for i := range count {
			attempts = append(attempts, attempt{open[(2*i+1)*len(open)/(2*count)], kind.fault})
		}
	}
	return attempts
}

// TestEachWriteFails learns the system calls by which a move changes the data directory. At each in turn
// the disk fails once, or is full from then on, or the daemon is killed.
func TestEachWriteFails(t *testing.T) {
	testenv.Slow(t)
	testenv.NotInLab(t)
	if os.Geteuid() != 0 {
		t.Skip("SKIPPING: it traps the system calls of other processes, which takes root")
	}
	var missed, reached int
	for what := range new(stage).moves() {
		t.Run(what, func(t *testing.T) {
			tried, hits := failEachWrite(t, what)
			t.Log(hits, "of", tried, "faults struck")
			require.Greater(t, hits, soakOr(tried/2, 0))
			missed, reached = missed+tried-hits, reached+hits
		})
	}
	require.Greater(t, reached, missed)
}

func failEachWrite(t *testing.T, what string) (tried, hits int) {
	// Compaction then follows nearly every capture.
	d := newDir(t, "FORKD_NETWORK=none", "FORKD_COMPACT_DEPTH=2")
	p := &trap{dir: d.dir}
	serve := func() error { return p.around(d.serve) }
	restart := func() {
		d.signal(t, syscall.SIGTERM)
		require.NoError(t, serve())
	}
	require.NoError(t, serve())
	s := newStage(t, d)
	prepare := s.moves()[what]
	m := prepare()
	points := p.record(func() { require.NoError(t, m.try()) })
	require.NoError(t, s.settle(m, nil))
	s.tidy()

	attempts := attemptsAt(points)
	m = prepare()
	for _, each := range attempts {
		point, fault := each.point, each.fault
		pid, where := d.process.Process.Pid, fmt.Sprint(fault, " at ", point)
		disarm := p.arm(point, map[string]func(string, bool) syscall.Errno{"EIO": failOnce, "ENOSPC": fillDisk, "kill": func(string, bool) syscall.Errno {
			_ = syscall.Kill(pid, syscall.SIGKILL)
			return 0
		}}[fault])
		var hit bool
		refusal := s.tryThroughACrash(m, func() bool { hit = disarm(); return hit && fault == "kill" }, serve)
		if hit {
			hits++
		}
		if fault == "ENOSPC" && refusal != nil {
			require.ErrorIs(t, refusal, errdefs.DiskFull, where)
		}
		// What a failed removal leaves is swept by the next daemon, and what a failed sync leaves is read by it.
		if hit && fault != "kill" && (isDurableStep(point.call) || strings.HasPrefix(point.call, "remove")) {
			restart()
		}
		before := s.describe(m.touches)
		require.NoError(t, s.settle(m, refusal), where)
		if refusal == nil || before != s.describe(m.touches) || what == "pause" || what == "resume" {
			require.LessOrEqual(t, len(d.vmms()), len(s.sandboxes), where)
			s.tidy()
			m = prepare()
		}
	}
	restart()
	s.requireNothingLeft()
	d.signal(t, syscall.SIGTERM)
	d.ok(t, "doctor", "--verify")
	return len(attempts), hits
}
