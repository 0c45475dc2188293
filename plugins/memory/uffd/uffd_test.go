package uffd

import (
	"context"
	"fmt"
	"os"
	"path/filepath"
	"strings"
	"syscall"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/forkd/forkd/core/base/fsutil"
	"github.com/forkd/forkd/core/plugin"
	"github.com/forkd/forkd/core/plugin/conformance"
	"github.com/forkd/forkd/core/plugin/memory"
)

func TestMain(m *testing.M) { conformance.Main(m, func() { memory.Kind.ServeDetached(New) }) }

func TestConformance(t *testing.T) { conformance.Memory(t, conformance.Self(t)) }

// daemon calls the backend over the wire, in a data directory whose path is too long for a socket's.
type daemon struct {
	memory.MemoryClient
	t       *testing.T
	spec    plugin.Spec
	process *plugin.Process
}

func newDaemon(t *testing.T) *daemon {
	conformance.RequireUserfaultfd(t)
	d := &daemon{t: t, spec: conformance.Self(t)}
	d.spec.DataDir = filepath.Join(d.spec.DataDir, strings.Repeat("long", 40))
	d.start()
	t.Cleanup(d.finish)
	return d
}

func (d *daemon) start() {
	var err error
	d.MemoryClient, d.process, err = memory.Kind.Start(d.spec)
	require.NoError(d.t, err)
}

func (d *daemon) helper() int {
	pid, err := plugin.HelperPid(context.Background(), filepath.Join(d.spec.DataDir, "run", "memory."+d.spec.Name))
	require.NoError(d.t, err)
	return pid
}

func (d *daemon) spawn(id string, view *memory.View) guest {
	source, err := d.Prepare(d.t.Context(), &memory.PrepareRequest{Id: id, View: view})
	require.NoError(d.t, err)
	return connect(d.t, source.GetPath(), view.GetSize())
}

func (d *daemon) watch(id string) <-chan string {
	reason := make(chan string, 1)
	go func() {
		lost, err := d.Wait(d.t.Context(), &memory.Instance{Id: id})
		assert.NoError(d.t, err)
		reason <- lost.GetReason()
	}()
	return reason
}

// finish releases everything, and checks that neither the helper nor a file is left.
func (d *daemon) finish() {
	ctx := context.Background()
	held, err := d.List(ctx, &memory.ListRequest{})
	require.NoError(d.t, err)
	for _, id := range held.GetIds() {
		_, err = d.Release(ctx, &memory.Instance{Id: id})
		require.NoError(d.t, err)
	}
	helper := d.helper()
	require.Zero(d.t, descriptorsOf(d.t, helper, "anon_inode:[userfaultfd]"))
	d.process.Close()
	eventually(d.t, func() bool {
		arguments, _ := os.ReadFile(fmt.Sprintf("/proc/%d/cmdline", helper))
		return len(arguments) == 0
	})
	left, err := fsutil.Names(filepath.Join(d.spec.DataDir, "run"))
	require.NoError(d.t, err)
	require.Empty(d.t, left)
}

func descriptorsOf(t *testing.T, pid int, prefix string) (count int) {
	paths, err := filepath.Glob(fmt.Sprintf("/proc/%d/fd/*", pid))
	require.NoError(t, err)
	for _, path := range paths {
		if target, _ := os.Readlink(path); strings.HasPrefix(target, prefix) {
			count++
		}
	}
	return count
}

func TestGuestIsServedWhileNoDaemonRuns(t *testing.T) {
	d, view := newDaemon(t), fullView(t, "python", 64)
	g, helper := d.spawn("a", view), d.helper()
	require.NoError(t, os.Remove(view.GetPieces()[0].GetPath())) // so that its working set must go too
	d.process.Close()
	g.holds(1, span{0, 64})
	d.start()
	held, err := d.List(t.Context(), &memory.ListRequest{})
	require.NoError(t, err)
	require.Equal(t, []string{"a"}, held.GetIds())
	require.Equal(t, helper, d.helper())
}

func TestKilledHelperIsReportedAndReplaced(t *testing.T) {
	d, view := newDaemon(t), fullView(t, "", 64)
	d.spawn("a", view).holds(1, one(0))
	lost := d.watch("a")
	require.NoError(t, syscall.Kill(d.helper(), syscall.SIGKILL))
	require.Contains(t, <-lost, "its memory has ended")
	require.Contains(t, <-d.watch("a"), "its memory has ended")
	d.spawn("b", view).holds(1, span{0, 64})
}

func TestWaitEndsWithTheRelease(t *testing.T) {
	d := newDaemon(t)
	g := d.spawn("a", fullView(t, "", 8))
	lost := d.watch("a")
	g.holds(1, span{0, 8})
	require.Empty(t, lost)
	_, err := d.Release(t.Context(), &memory.Instance{Id: "a"})
	require.NoError(t, err)
	require.NotEmpty(t, <-lost)
}

func TestIdleChildrenHoldNoThreads(t *testing.T) {
	const children = 200
	d, view := newDaemon(t), fullView(t, "", 8)
	for i := range children {
		d.spawn(fmt.Sprint(i), view).holds(1, one(0))
	}
	threads, err := fsutil.Names(fmt.Sprintf("/proc/%d/task", d.helper()))
	require.NoError(t, err)
	require.Less(t, len(threads), children/2)
}
