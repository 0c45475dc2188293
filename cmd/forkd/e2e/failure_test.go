package e2e

import (
	"errors"
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"slices"
	"syscall"
	"testing"

	"github.com/stretchr/testify/require"
	"golang.org/x/sys/unix"

	"github.com/forkd/forkd/bridge/api"
	"github.com/forkd/forkd/core/base/testenv"
	"github.com/forkd/forkd/core/errdefs"
	"github.com/forkd/forkd/core/plugin"
)

// witness is a sandbox that changes other pages and blocks before each attempt on it.
type witness struct {
	box
	step  int
	whole string
}

func newWitness(t *testing.T, d *daemon) *witness {
	w := &witness{box: d.founder(t)}
	w.eval(t, fmt.Sprintf(ballast, 8)+`
def scribble(n):
    with open(f"/srv/step-{n}", "w") as file: file.write(str(n)); os.fsync(file.fileno())
def scribbles():
    os.system("sync; echo 1 >/proc/sys/vm/drop_caches")
    return [open(f"/srv/{name}").read() for name in sorted(os.listdir("/srv"))]`)
	return w
}

func (w *witness) change(t *testing.T) {
	w.step++
	w.whole += "x"
	w.live(t, "x", w.whole)
	w.eval(t, fmt.Sprintf("stir(%[1]d); scribble(%[1]d)", w.step))
}

// requireTrueCopy compares a fresh fork with the source.
func (w *witness) requireTrueCopy(t *testing.T) {
	t.Helper()
	child := w.fork(t, 1)[0]
	require.Equal(t, w.eval(t, "digest(), scribbles()"), child.eval(t, "digest(), scribbles()"))
	child.live(t, "", w.whole)
	child.kill(t)
}

// stored lists the directories of all layers and snapshots.
func (d *daemon) stored(t *testing.T) (names []string) {
	for _, entry := range append(entries(t, d.dir+"/layers"), entries(t, d.dir+"/snapshots")...) {
		names = append(names, entry.Name())
	}
	return names
}

func TestBranchThatFailsAtEachStep(t *testing.T) {
	testenv.SlowInLab(t)
	// After these, the branch has still succeeded.
	harmless := []string{"before Resume", "after Resume", "before RebaseDisk", "after RebaseDisk"}
	faults := []string{"after Capture", "after SealDisk", "after AddLayer", "before RebaseDisk"}
	backends := []string{"layers"}
	if testenv.All() && !testenv.InLab() {
		backends = append(backends, "files")
	}
	// Package integration fails each step on fakes. These show that the real backends lose no change either.
	if isSoak() {
		faults = nil
		for _, step := range []string{"PauseAndCapture", "SealDisk", "Capture", "Resume", "FinishCapture", "LocateLayers", "ExportSeal", "AddLayer", "PersistLayers", "RebaseDisk"} {
			faults = append(faults, "before "+step, "after "+step)
		}
	}
	for _, backend := range backends {
		t.Run(backend, func(t *testing.T) {
			d, arm := newFaultyDaemon(t, backend)
			w := newWitness(t, d)
			for _, fault := range faults {
				t.Log(fault)
				w.change(t)
				before, fired := d.stored(t), arm(fault)
				_, err := d.Branch(within(t), w.ID, api.BranchRequest{})
				require.True(t, fired(), fault)
				if slices.Contains(harmless, fault) {
					require.NoError(t, err, fault)
				} else {
					require.ErrorIs(t, err, errdefs.DiskFull, fault)
					require.Equal(t, before, d.stored(t), fault)
				}
				w.change(t)
				w.requireTrueCopy(t)
			}
		})
	}
}

func TestBranchOnAFullDisk(t *testing.T) {
	if os.Geteuid() != 0 {
		t.Skip("SKIPPING: it mounts a small file system, which takes root")
	}
	testenv.SlowInLab(t)
	d := &daemon{dir: filepath.Join(scratch, "small")}
	require.NoError(t, os.Mkdir(d.dir, 0o700))
	// With room for the guest's memory twice: after a capture that failed Firecracker writes it all
	// out, and on a tmpfs reading it fills the holes of the parent's file.
	require.NoError(t, unix.Mount("tmpfs", d.dir, "tmpfs", 0, "size=1200m"))
	t.Cleanup(func() { require.NoError(t, errors.Join(d.finish(), unix.Unmount(d.dir, 0))) })
	require.NoError(t, exec.Command("cp", "-a", "--sparse=always", prepared+"/.", d.dir).Run())
	require.NoError(t, d.serve())
	w := newWitness(t, d)
	w.change(t)

	var disk unix.Statfs_t
	require.NoError(t, unix.Statfs(d.dir, &disk))
	require.NoError(t, exec.Command("fallocate", "-l", fmt.Sprint(int64(disk.Bavail)*disk.Bsize-1<<20), d.dir+"/filler").Run())
	before := d.stored(t)
	_, err := d.Branch(within(t), w.ID, api.BranchRequest{})
	require.ErrorIs(t, err, errdefs.DiskFull)
	require.Equal(t, before, d.stored(t))
	require.NoError(t, os.Remove(d.dir+"/filler"))
	w.change(t)
	w.requireTrueCopy(t)
}

func TestBranchAfterTheDaemonWasKilled(t *testing.T) {
	testenv.SlowInLab(t)
	d := newDaemon(t)
	w := newWitness(t, d)
	w.change(t)
	w.branch(t)
	w.change(t)
	d.signal(t, syscall.SIGKILL)
	require.NoError(t, d.serve())
	w.change(t)
	w.requireTrueCopy(t)
}

func TestDeadHelperFailsItsSandboxesAndLosesNoFile(t *testing.T) {
	testenv.RequireVMs(t)
	testenv.Slow(t)
	helpers := map[string]string{"storage.layers": "FORKD_STORAGE=layers"}
	if testenv.Hypervisor() == "firecracker" {
		helpers["memory.uffd"] = "FORKD_MEMORY=uffd"
	}
	for helper, setting := range helpers {
		t.Run(helper, func(t *testing.T) {
			d := newDaemonOn(t, setting)
			b := d.one(t)
			b.sh(t, "echo kept >/srv/file; sync")
			pid, err := plugin.HelperPid(within(t), d.dir+"/run/"+helper)
			require.NoError(t, err)
			require.NoError(t, syscall.Kill(pid, syscall.SIGKILL))
			eventually(t, "it has failed", func() bool { return b.refresh(t).State == "failed" })
			require.Contains(t, text(b.refresh(t).Reason), "helper")
			require.Empty(t, d.vmms())
			require.Equal(t, "2", d.one(t).eval(t, "1 + 1"))
			if !testenv.InLab() || testenv.All() {
				b.do(t, d.Restart)
				require.Equal(t, "kept", b.sh(t, "cat /srv/file"))
			}
		})
	}
}
