package integration

import (
	"encoding/json"
	"os"
	"os/exec"
	"strings"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/forkd/forkd/cmd/forkd/internal/cli"
	"github.com/forkd/forkd/cmd/forkd/internal/daemontest"
)

// The test program doubles as the command line, which needs a process of its own for its standard streams.
const asCommandLine = "FORKD_TEST_AS_COMMAND_LINE"

func TestMain(m *testing.M) {
	if os.Getenv(asCommandLine) != "" {
		os.Exit(cli.Main())
	}
	m.Run()
}

// terminal runs the command line in a directory of its own, against a daemon that is in no bubble.
type terminal struct {
	*daemon
	t          *testing.T
	dir, token string
}

func newTerminal(t *testing.T) terminal {
	d := daemontest.New(t, daemontest.OnLoopback)
	return terminal{d, t, t.TempDir(), d.Token}
}

func (c terminal) withToken(token string) terminal {
	c.token = token
	return c
}

type printed struct {
	stdout, stderr string
	status         int
}

func (c terminal) forkd(stdin string, args ...string) printed {
	self, err := os.Executable()
	require.NoError(c.t, err)
	var stdout, stderr strings.Builder
	cmd := exec.CommandContext(c.t.Context(), self, args...)
	cmd.Dir, cmd.Stdin, cmd.Stdout, cmd.Stderr = c.dir, strings.NewReader(stdin), &stdout, &stderr
	// A program built with the race detector would otherwise sleep as it exits.
	cmd.Env = []string{asCommandLine + "=1", "FORKD_URL=" + c.URL(), "FORKD_TOKEN=" + c.token, "HOME=" + c.dir, "GORACE=atexit_sleep_ms=0"}
	require.NoError(c.t, cmd.Start())
	_ = cmd.Wait()
	return printed{stdout.String(), stderr.String(), cmd.ProcessState.ExitCode()}
}

// ok runs forkd, which must succeed, and returns its output.
func (c terminal) ok(args ...string) string {
	c.t.Helper()
	result := c.forkd("", args...)
	require.Zero(c.t, result.status, "%v: %s", args, result.stderr)
	return strings.TrimSpace(result.stdout)
}

// exitsWith runs forkd, which must end with the status and name the cause.
func (c terminal) exitsWith(status int, cause string, args ...string) {
	c.t.Helper()
	result := c.forkd("", args...)
	require.Equal(c.t, status, result.status, "%v: %s", args, result.stderr)
	require.Contains(c.t, result.stderr, cause, args)
}

// printedJSON runs forkd with --json, and decodes what it prints.
func printedJSON[Value any](c terminal, args ...string) (value Value) {
	c.t.Helper()
	require.NoError(c.t, json.Unmarshal([]byte(c.ok(append(args, "--json")...)), &value))
	return value
}
