package e2e

import (
	"bufio"
	"crypto/sha256"
	"fmt"
	"io"
	"os"
	"os/exec"
	"strings"
	"syscall"
	"testing"
	"time"

	"github.com/creack/pty"
	"github.com/stretchr/testify/require"

	"github.com/forkd/forkd/core/base/testenv"
)

func startPiped(t testing.TB, cmd *exec.Cmd) (io.WriteCloser, io.ReadCloser) {
	stdin, err := cmd.StdinPipe()
	require.NoError(t, err)
	stdout, err := cmd.StdoutPipe()
	require.NoError(t, err)
	require.NoError(t, cmd.Start())
	stop := time.AfterFunc(4*patience, func() { _ = cmd.Process.Kill() })
	t.Cleanup(func() { _, _, _ = stop.Stop(), cmd.Process.Kill(), cmd.Wait() })
	return stdin, stdout
}

// expect reads up to and including text.
func expect(t testing.TB, from *bufio.Reader, text string) {
	t.Helper()
	for seen := ""; !strings.HasSuffix(seen, text); {
		next, err := from.ReadByte()
		require.NoError(t, err, "waiting for %q after %q", text, seen)
		seen += string(next)
	}
}

func exitStatus(cmd *exec.Cmd) int {
	_ = cmd.Wait()
	return cmd.ProcessState.ExitCode()
}

func TestCommandLineStreams(t *testing.T) {
	testenv.NotInLab(t)
	b := shared.one(t)
	const survivors = "grep -lsx 'yes\\|sleep' /proc/[0-9]*/comm"

	t.Run("piped input and output flow as they are written", func(t *testing.T) {
		cmd := shared.command("run", "--", "bash", "-c", `while read x; do echo "got $x"; done; exit 5`)
		stdin, stdout := startPiped(t, cmd)
		for _, line := range []string{"one\n", "two\n"} {
			fmt.Fprint(stdin, line)
			expect(t, bufio.NewReader(stdout), "got "+line)
		}
		stdin.Close()
		require.Equal(t, 5, exitStatus(cmd))
		require.Equal(t, outcome{}, shared.forkdWithInput(strings.Repeat("x", 8<<20), "exec", b.ID, "--", "true"))
	})
	t.Run("Ctrl-C and a closed pipe stop the guest's command", func(t *testing.T) {
		cmd := shared.command("exec", "--timeout-secs=0", b.ID, "--", "bash", "-c", "sleep 1000 & echo ready; wait")
		_, stdout := startPiped(t, cmd)
		expect(t, bufio.NewReader(stdout), "ready")
		require.NoError(t, cmd.Process.Signal(syscall.SIGINT))
		require.Equal(t, 130, exitStatus(cmd))

		cmd = shared.command("exec", "--timeout-secs=0", b.ID, "--", "yes")
		_, stdout = startPiped(t, cmd)
		expect(t, bufio.NewReader(stdout), "y\n")
		stdout.Close()
		require.Equal(t, 141, exitStatus(cmd))
		require.Empty(t, b.try(t, survivors).Stdout)
	})
	t.Run("a detached command is listed and attached to", func(t *testing.T) {
		process := shared.ok(t, "exec", "-d", b.ID, "--", "sh", "-c", "echo '\x1b[2Jhi'; exit 2")
		require.Equal(t, outcome{stdout: "\x1b[2Jhi\n", status: 2}, shared.forkd("attach", b.ID, process))
		table := shared.ok(t, "ps", b.ID)
		require.Regexp(t, process+" .* exited 2", table)
		require.NotContains(t, table, "\x1b")
	})
	t.Run("shell is a real terminal", func(t *testing.T) {
		cmd := shared.command("shell", b.ID)
		terminal, err := pty.StartWithSize(cmd, &pty.Winsize{Cols: 91, Rows: 31})
		require.NoError(t, err)
		defer terminal.Close()
		defer time.AfterFunc(patience, func() { _ = cmd.Process.Kill() }).Stop()
		screen := bufio.NewReader(terminal)
		expect(t, screen, "# ")
		// The program that sleeps says so itself: bash loses a signal that comes just before its exec.
		fmt.Fprint(terminal, `stty size; until [ "$(stty size)" = "40 120" ]; do :; done; perl -e 'syswrite STDOUT, "re"."sized"; sleep 1000'`+"\r")
		expect(t, screen, "31 91")
		require.NoError(t, pty.Setsize(terminal, &pty.Winsize{Cols: 120, Rows: 40}))
		expect(t, screen, "resized")
		fmt.Fprint(terminal, "\x03") // for the guest's sleep, and not for forkd
		expect(t, screen, "# ")
		fmt.Fprint(terminal, "exit 6\r")
		require.Equal(t, 6, exitStatus(cmd))
	})
	t.Run("the shell completes ids and tags", func(t *testing.T) {
		require.Contains(t, shared.ok(t, "__complete", "exec", ""), b.ID)
		require.Contains(t, shared.ok(t, "__complete", "rollback", b.ID, ""), "python\n")
		require.Contains(t, shared.ok(t, "__complete", "run", "--tag", ""), "python\n")
		require.Contains(t, shared.ok(t, "completion", "zsh"), "#compdef forkd")
	})
}

// peakMemory is the most that a process has had resident.
func peakMemory(t testing.TB, pid int) (kibibytes int) {
	status, err := os.ReadFile(fmt.Sprintf("/proc/%d/status", pid))
	require.NoError(t, err)
	_, rest, _ := strings.Cut(string(status), "VmHWM:")
	_, err = fmt.Sscan(rest, &kibibytes)
	require.NoError(t, err)
	return kibibytes
}

func TestLargeOutputPassesInBoundedMemory(t *testing.T) {
	testenv.Slow(t)
	count := soakOr(16<<10, 3<<10) // 1 GiB, or three times the bound
	if testenv.InLab() {
		count = 1 << 10
	}
	d := newDaemon(t)
	cmd := d.command("exec", "--timeout-secs=0", d.one(t).ID, "--", "bash", "-c", "echo; read x; "+blocksScript(count)+"; read x")
	stdin, stdout := startPiped(t, cmd)
	output := bufio.NewReader(stdout)
	expect(t, output, "\n")
	before := map[int]int{cmd.Process.Pid: 0, d.process.Process.Pid: 0}
	for pid := range before {
		before[pid] = peakMemory(t, pid)
	}
	fmt.Fprintln(stdin)
	got, want := sha256.New(), sha256.New()
	_, err := io.CopyN(got, output, int64(count)<<16)
	require.NoError(t, err)
	for i := range count {
		fmt.Fprint(want, block(i))
	}
	require.Equal(t, want.Sum(nil), got.Sum(nil))
	for pid, peak := range before {
		grown := peakMemory(t, pid) - peak
		t.Logf("process %d grew by %d KiB", pid, grown)
		require.Less(t, grown, 64<<10)
	}
	fmt.Fprintln(stdin)
	require.Zero(t, exitStatus(cmd))
}
