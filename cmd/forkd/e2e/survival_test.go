package e2e

import (
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/forkd/forkd/bridge/api"
	"github.com/forkd/forkd/core/base/testenv"
	"github.com/forkd/forkd/core/errdefs"
)

// survivor returns a child, and checks at the end that it answers and has kept its variables.
func survivor(t *testing.T) box {
	child := shared.one(t)
	child.eval(t, "kept = 'still here'")
	t.Cleanup(func() {
		require.Equal(t, "alive", child.sh(t, "echo alive"))
		require.Equal(t, "'still here'", child.eval(t, "kept"))
	})
	return child
}

func TestAgentOutlivesAWorkloadThatTakesAllMemory(t *testing.T) {
	testenv.SlowInLab(t)
	result := survivor(t).execWith(t, api.ExecRequest{Args: []string{"dd", "if=/dev/zero", "of=/dev/null", "bs=440M", "count=1"}})
	require.Equal(t, []any{-9, true}, []any{result.ExitCode, result.OOMKilled}, "%+v", result)
}

func TestAgentOutlivesAWorkloadThatTakesAllProcesses(t *testing.T) {
	testenv.SlowInLab(t)
	child := survivor(t)
	// They stay behind, and hold on to every process that the command was allowed.
	result := child.execWith(t, api.ExecRequest{Args: []string{"perl", "-e", `while (defined($pid = fork)) { $pid or sleep 9000 } exit 1`}})
	require.Contains(t, result.Stderr, "limit of", "%+v", result)
}

func TestAgentOutlivesAWorkloadThatTakesAllCPU(t *testing.T) {
	child := survivor(t)
	child.sh(t, "for i in $(seq 16); do (while :; do :; done) & done")
	require.True(t, child.execWith(t, api.ExecRequest{Args: shell("while :; do :; done"), TimeoutSecs: new(1.0)}).TimedOut)
}

func TestAgentOutlivesFullMemoryFileSystems(t *testing.T) {
	testenv.SlowInLab(t)
	result := survivor(t).try(t, "fallocate -l $(df --output=avail -B1 /dev/shm | tail -1) /dev/shm/all; cat /dev/zero >/run/all")
	require.Contains(t, result.Stderr, "No space left")
}

func TestKilledAgentIsRestartedAndRunsNothingTwice(t *testing.T) {
	child := shared.one(t)
	_, err := shared.Exec(within(t), child.ID, api.ExecRequest{Args: shell("echo ran >>/run/count; kill -TERM 1; kill -KILL $PPID; sleep 9000")})
	require.ErrorIs(t, err, errdefs.Unavailable)
	require.ErrorContains(t, err, "restarted")
	require.Equal(t, "ran\n"+child.ID, child.sh(t, "cat /run/count; hostname"))
}
