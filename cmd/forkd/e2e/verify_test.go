package e2e

import (
	"os"
	"path/filepath"
	"slices"
	"strings"
	"syscall"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/forkd/forkd/core/base/fsutil"
	"github.com/forkd/forkd/core/base/testenv"
	"github.com/forkd/forkd/core/layer"
	"github.com/forkd/forkd/core/snapshot"
)

func (d *daemon) manifestOf(t *testing.T, tag string) (path string, manifest snapshot.Manifest) {
	paths, _ := filepath.Glob(d.dir + "/snapshots/*/manifest.json")
	at := slices.IndexFunc(paths, func(path string) bool { return fsutil.ReadJSON(path, &manifest) == nil && manifest.Tag == tag })
	require.GreaterOrEqual(t, at, 0)
	return paths[at], manifest
}

func TestVerifyNamesWhatIsDamagedAndRepairErasesNothing(t *testing.T) {
	testenv.NotInLab(t)
	testenv.Slow(t)
	d := newDaemon(t)
	paused, bystander := d.one(t), d.one(t)
	bystander.eval(t, "kept = 1")
	rotten := paused.branch(t)
	paused.do(t, d.Pause)
	gone := d.one(t)
	unreadable := gone.branch(t)
	gone.kill(t)
	d.ok(t, "volume", "create", "data")
	require.Contains(t, d.forkd("doctor", "--verify").stderr, "`forkd stop` ends it")
	d.signal(t, syscall.SIGTERM)
	require.Regexp(t, `(?s)^STATUS.*\nok +read +snapshots: 4, layers: 4, kernels and images: 3, sandboxes: 2, volumes: 1$`, d.ok(t, "doctor", "--verify"))

	_, manifest := d.manifestOf(t, rotten)
	top, err := layer.Open(filepath.Join(d.dir, "layers", manifest.Layers[1]))
	require.NoError(t, err)
	memory, err := os.OpenFile(top.Path(layer.Memory), os.O_WRONLY, 0)
	require.NoError(t, err)
	defer memory.Close()
	_, err = memory.WriteAt([]byte("rotten"), top.Parts[layer.Memory].Extents[0].Offset)
	require.NoError(t, err)
	path, manifest := d.manifestOf(t, unreadable)
	require.NoError(t, os.Truncate(path, 10))
	volumes, _ := filepath.Glob(d.dir + "/volumes/vol-*")
	require.NoError(t, os.Remove(volumes[0]))

	report := d.forkd("doctor", "--verify")
	require.Equal(t, 1, report.status)
	for _, line := range []string{"snapshot " + rotten + " .*does not have its hash", "sandbox " + paused.ID + " ", "snapshot " + manifest.ID + " .*--repair moves it", "volume data "} {
		require.Regexp(t, `(?m)^fail +`+line, report.stdout)
	}
	require.Equal(t, 4, strings.Count(report.stdout, "\nfail "))
	require.ErrorContains(t, d.serve(), "forkd doctor --repair")

	require.Regexp(t, `(?m)^warn +snapshot `+manifest.ID, d.forkd("doctor", "--repair").stdout)
	require.NoError(t, d.serve())
	require.Equal(t, "1", bystander.eval(t, "kept"))
	require.FileExists(t, filepath.Join(d.dir, "damaged/snapshots", manifest.ID, "vmstate"))
	_, err = layer.Open(filepath.Join(d.dir, "damaged/layers", manifest.Layers[1]))
	require.NoError(t, err)
}

func TestStopCanPauseAll(t *testing.T) {
	testenv.NotInLab(t)
	testenv.Slow(t)
	d := newDaemon(t)
	boxes := d.spawn(t, 2)
	boxes[0].eval(t, "kept = 1")
	require.NoError(t, syscall.Kill(*boxes[1].Pid, syscall.SIGKILL))
	eventually(t, "it has failed", func() bool { return boxes[1].refresh(t).State == "failed" })
	require.Equal(t, 2, d.forkd("stop", "--pause", "--kill").status)
	d.ok(t, "stop", "--pause")
	require.Empty(t, d.vmms())
	require.NoError(t, d.serve())
	require.Equal(t, "paused", boxes[0].refresh(t).State)
	require.Equal(t, "1", boxes[0].eval(t, "kept"))
}
