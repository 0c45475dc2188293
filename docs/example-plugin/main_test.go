package main

import (
	"bytes"
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"slices"
	"strings"
	"syscall"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/forkd/forkd/core/base/testenv"
	"github.com/forkd/forkd/core/plugin/conformance"
)

func TestMain(m *testing.M) { conformance.Main(m, main) }

func TestConformance(t *testing.T) {
	spec := conformance.Self(t)
	spec.Settings = map[string]string{"dir": t.TempDir()}
	conformance.Memory(t, spec)
}

func TestRealSandboxesRunFromTheCopy(t *testing.T) {
	testenv.RequireHypervisor(t, "qemu")
	dataDir, pluginDir, ramDir := t.TempDir(), t.TempDir(), t.TempDir()
	require.NoError(t, testenv.LinkAssets(dataDir))
	output, err := exec.Command("go", "build", "-buildvcs=false", "-o", filepath.Join(pluginDir, "forkd-plugin-memory-ramcopy"), ".").CombinedOutput()
	require.NoError(t, err, "%s", output)

	forkd := func(args ...string) string {
		var stderr bytes.Buffer
		cmd := exec.Command(testenv.Program("forkd"), args...)
		cmd.Stderr = &stderr
		cmd.Env = append(slices.DeleteFunc(os.Environ(), func(entry string) bool { return strings.HasPrefix(entry, "FORKD_") }),
			"FORKD_DATA_DIR="+dataDir, "FORKD_LISTEN=127.0.0.1:0", "FORKD_HYPERVISOR=qemu", "FORKD_POOL_SIZE=0",
			"FORKD_MEMORY=ramcopy", "FORKD_PLUGIN_DIR="+pluginDir, "FORKD_PLUGIN_SETTINGS=memory.ramcopy.dir="+ramDir)
		stdout, err := cmd.Output()
		require.NoError(t, err, stderr.String())
		return strings.TrimSpace(string(stdout))
	}
	t.Cleanup(func() {
		forkd("stop", "--kill")
		require.Empty(t, glob(t, ramDir+"/instances/*"))
	})

	require.Equal(t, "hello", forkd("run", "--", "echo", "hello"))
	copies := glob(t, ramDir+"/copies/*")
	require.Len(t, copies, 1)
	first, err := os.Stat(copies[0])
	require.NoError(t, err)

	require.Equal(t, "45", forkd("eval", forkd("fork", "-n", "1"), "int(np.arange(10).sum())"))
	links := glob(t, ramDir+"/instances/*")
	require.Len(t, links, 1)
	second, err := os.Stat(links[0])
	require.NoError(t, err)
	require.True(t, os.SameFile(first, second), "the memory was copied again")
	inode := fmt.Appendf(nil, " %d ", second.Sys().(*syscall.Stat_t).Ino) // the VMM has the file under a name of its own
	require.True(t, slices.ContainsFunc(glob(t, "/proc/[0-9]*/maps"), func(path string) bool {
		mappings, _ := os.ReadFile(path)
		return bytes.Contains(mappings, inode)
	}), "no VMM maps the copy")
}

func glob(t *testing.T, pattern string) []string {
	paths, err := filepath.Glob(pattern)
	require.NoError(t, err)
	return paths
}
