package main

import (
	"os"
	"os/exec"
	"path/filepath"
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/forkd/forkd/core/base/testenv"
)

func TestOnlyForkdVariablesAreInherited(t *testing.T) {
	t.Setenv("FORKD_KEPT", "host")
	t.Setenv("FORKD_REPLACED", "host")
	t.Setenv("SECRET", "host")
	env, err := environment([]string{"FORKD_REPLACED=given", "PAIR=a=b", "EMPTY="})
	require.NoError(t, err)
	assert.Subset(t, env, map[string]string{"FORKD_KEPT": "host", "FORKD_REPLACED": "given", "PAIR": "a=b", "EMPTY": ""})
	assert.NotContains(t, env, "SECRET")
}

func TestMalformedVariablesAreRefused(t *testing.T) {
	for entry, words := range map[string]string{"NAME": "is not NAME=value", "=value": "is not a variable's name"} {
		_, err := environment([]string{entry})
		assert.ErrorContains(t, err, words)
	}
}

// tour asks KVM for a machine, since the device alone proves little.
const tour = `set -e
pwd
cat "$SHARE/note"
echo changed >"$SHARE/note"
python3 -c 'import fcntl, os; KVM_CREATE_VM = 0xAE01; fcntl.ioctl(os.open("/dev/kvm", os.O_RDWR), KVM_CREATE_VM); print("kvm")'
mkdir /sys/fs/cgroup/tour
(cd /sys/fs/cgroup/tour && ls cpu.max memory.max pids.max)
echo complaint >&2
exit 42`

func TestACommandRunsInTheLab(t *testing.T) {
	testenv.RequireHypervisor(t, "qemu")
	share := filepath.Join(t.TempDir(), "shared directory")
	inner, note := filepath.Join(share, "inner"), filepath.Join(share, "note")
	require.NoError(t, os.MkdirAll(inner, 0o700))
	require.NoError(t, os.WriteFile(note, []byte("from the host\n"), 0o600))

	var stdout, stderr strings.Builder
	lab := exec.CommandContext(t.Context(), testenv.Program("forkd-lab"), "--data-dir", testenv.Assets(), "--memory-mib", "512",
		"--share", share, "--env", "SHARE="+share, "--", "sh", "-c", tour)
	lab.Dir, lab.Stdout, lab.Stderr = inner, &stdout, &stderr
	var exit *exec.ExitError
	require.ErrorAs(t, lab.Run(), &exit)
	require.Equal(t, 42, exit.ExitCode(), stderr.String())
	assert.Equal(t, inner+"\nfrom the host\nkvm\ncpu.max\nmemory.max\npids.max\n", stdout.String())
	assert.Contains(t, stderr.String(), "complaint\n")
	kept, err := os.ReadFile(note)
	require.NoError(t, err)
	assert.Equal(t, "from the host\n", string(kept), "changes in the lab are discarded")
}
