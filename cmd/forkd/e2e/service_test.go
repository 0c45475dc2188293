package e2e

import (
	"os"
	"os/exec"
	"path/filepath"
	"slices"
	"strings"
	"syscall"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/forkd/forkd/core/base/host"
	"github.com/forkd/forkd/core/base/testenv"
	"github.com/forkd/forkd/core/config/datadir"
)

func readUnit(t *testing.T) (text string, words map[string][]string) {
	content, err := os.ReadFile("../../../configs/forkd.service")
	require.NoError(t, err)
	words = map[string][]string{}
	for line := range strings.Lines(string(content)) {
		if key, value, found := strings.Cut(line, "="); found && !strings.HasPrefix(line, "#") {
			words[key] = append(words[key], strings.Fields(value)...)
		}
	}
	return string(content), words
}

func TestSystemdAcceptsTheUnit(t *testing.T) {
	testenv.NotInLab(t)
	text, unit := readUnit(t)
	require.Equal(t, []string{"process"}, unit["KillMode"])
	for key := range unit {
		require.NotRegexp(t, `^(Protect|Private|ReadOnly|ReadWrite|Inaccessible|Bind|Root|Temporary)`, key, "it may make a mount namespace")
	}
	if _, err := exec.LookPath("systemd-analyze"); err != nil {
		t.Skip("SKIPPING: systemd is not installed")
	}
	path := filepath.Join(t.TempDir(), "forkd.service")
	require.NoError(t, os.WriteFile(path, []byte(strings.ReplaceAll(text, unit["ExecStart"][0], testenv.Program("forkd"))), 0o644))
	output, err := exec.Command("systemd-analyze", "verify", path).CombinedOutput()
	require.NoError(t, err, "%s", output)
	require.NotContains(t, string(output), "forkd.service")
}

// It stands in for systemd: the unit's capabilities and umask, and a restart that signals the daemon alone.
func TestRestartUnderTheUnitsRestrictionsKeepsSandboxes(t *testing.T) {
	testenv.NotInLab(t)
	requireRoot(t)
	testenv.Slow(t)
	_, unit := readUnit(t)
	d := newDir(t, "FORKD_JAIL=true")
	start := func() {
		kept := strings.ToLower(strings.ReplaceAll(strings.Join(unit["CapabilityBoundingSet"], ""), "CAP_", ",+"))
		forkd := d.command("start")
		cmd := exec.Command("sh", slices.Concat([]string{"-c", `umask "$0" && exec setpriv --no-new-privs "$@"`, unit["UMask"][0], "--bounding-set=-all" + kept}, forkd.Args)...)
		cmd.Env = forkd.Env
		output, err := cmd.CombinedOutput()
		require.NoError(t, err, "%s", output)
	}
	start()
	id := d.ok(t, "fork")
	d.ok(t, "eval", id, "kept = 7")
	vmms := d.vmms()
	require.NotZero(t, host.ProcessUser(vmms[0]))

	address, err := datadir.ReadAddress(d.dir)
	require.NoError(t, err)
	require.Contains(t, procText(t, address.Pid, "status"), "NoNewPrivs:\t1")
	require.NoError(t, syscall.Kill(address.Pid, syscall.SIGTERM))
	eventually(t, "the daemon has ended", func() bool { return !isAlive(address.Pid) })
	start()
	require.Equal(t, vmms, d.vmms())
	d.ok(t, "branch", id, "--tag", "later")
	require.Equal(t, "7", d.ok(t, "eval", d.ok(t, "fork", "--tag", "later"), "kept"))
}
