package e2e

import (
	"crypto/rand"
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"regexp"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/forkd/forkd/bridge/api"
	"github.com/forkd/forkd/core/base/testenv"
	"github.com/forkd/forkd/core/config/datadir"
)

func TestNodeIsBuiltOnFirstUseAndUsesASecret(t *testing.T) {
	testenv.Slow(t)
	testenv.NotInLab(t)
	w, value := newInternet(t), rand.Text()
	hosts := newSecretHosts(t, w)
	d := w.daemon(t, "FORKD_NETWORK=user", "SSL_CERT_FILE="+hosts.roots)
	first := d.command("run", "--tag", "node", "--", "node", "--print", "6 * 7")
	var stdout, stderr strings.Builder
	first.Stdout, first.Stderr = &stdout, &stderr
	w.onHost(t, first.Start)
	require.NoError(t, first.Wait(), stderr.String())
	require.Equal(t, "42\n", stdout.String())
	require.Contains(t, stderr.String(), "=> booting", "the first use shows the build's log")

	b := d.spawnFrom(t, "node", api.ChildOptions{Secrets: apiKey(value)})[0]
	require.Equal(t, "200", b.sh(t, `node --eval '
require("https").get("https://api.example.com/", {headers: {authorization: process.env.API_KEY}}, reply => console.log(String(reply.resume().statusCode)))'`))
	require.Equal(t, "api "+value, hosts.take())
}

func TestSecretsManualsExamples(t *testing.T) {
	testenv.NotInLab(t)
	page, err := os.ReadFile("../../../docs/reference/secrets.md")
	require.NoError(t, err)
	w, value := newInternet(t), rand.Text()
	hosts := newSecretHosts(t, w)
	// The first example starts the daemon, which must not inherit the value.
	d := w.directory(t, "FORKD_NETWORK=user", "SSL_CERT_FILE="+hosts.roots)
	// `make test` keeps the wheels in the environment that has the client's dependencies.
	python := filepath.Join(os.Getenv("FORKD_TEST_WHEELHOUSE"), "../bin/python")
	examples := regexp.MustCompile("(?s)```(sh|python)\n(.*?)```").FindAllStringSubmatch(string(page), -1)
	require.Len(t, examples, 2)
	for _, example := range examples {
		cmd := exec.Command("sh", "-ec", example[2])
		if example[1] == "python" {
			if !filepath.IsAbs(python) {
				testenv.Missing(t, "FORKD_TEST_WHEELHOUSE is not set")
			}
			cmd = exec.Command(python, "-B", "-c", example[2])
		}
		cmd.Env = append(d.command().Env, "API_KEY="+value, "PYTHONPATH=../../../python", "PATH="+testenv.Program("")+":"+os.Getenv("PATH"))
		require.Contains(t, w.output(t, cmd), "welcome")
		require.Equal(t, "api "+value, hosts.take())
		started, err := datadir.ReadAddress(d.dir)
		require.NoError(t, err)
		environment, err := os.ReadFile(fmt.Sprintf("/proc/%d/environ", started.Pid))
		require.NoError(t, err)
		require.Contains(t, string(environment), d.dir)
		require.NotContains(t, string(environment), value)
	}
}

// BenchmarkSecretAtSpawn takes turns, so that a busy host slows each kind alike.
func BenchmarkSecretAtSpawn(b *testing.B) {
	d := newInternet(b).daemon(b, "FORKD_NETWORK=netns")
	withSecret := api.ChildOptions{Secrets: apiKey("some-value")}
	trusting := d.spawnFrom(b, "python", withSecret)[0]
	tag := trusting.branch(b)
	trusting.kill(b)
	took := map[string][]time.Duration{}
	for b.Loop() {
		for kind, request := range map[string]api.SpawnRequest{
			"plain":           {SnapshotTag: "python"},
			"secret":          {SnapshotTag: "python", ChildOptions: withSecret},
			"secret-trusting": {SnapshotTag: tag, ChildOptions: withSecret},
		} {
			began := time.Now()
			child := d.spawnFrom(b, request.SnapshotTag, request.ChildOptions)[0]
			took[kind] = append(took[kind], time.Since(began))
			child.kill(b)
		}
	}
	for kind, times := range took {
		slices.Sort(times)
		b.ReportMetric(times[len(times)/2].Seconds()*1000, kind+"-ms")
	}
}
