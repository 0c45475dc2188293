package e2e

import (
	"archive/tar"
	"bytes"
	"context"
	"crypto/rand"
	"embed"
	"fmt"
	"io"
	"os"
	"regexp"
	"strings"
	"testing"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/forkd/forkd/bridge/api"
	"github.com/forkd/forkd/core/base/tarutil"
	"github.com/forkd/forkd/core/base/testenv"
	"github.com/forkd/forkd/core/errdefs"
)

// The lab has the test program, and not its directory.
//
//go:embed testdata/stack
var stackFiles embed.FS

// stackPart writes a root file system without the paths that match, since each byte is slow to load under emulation.
func stackPart(t testing.TB, without string) string {
	whole, err := os.Open(testenv.StackImage(t))
	require.NoError(t, err)
	defer whole.Close()
	part, err := os.Create(t.TempDir() + "/root.tar")
	require.NoError(t, err)
	defer part.Close()
	unwanted, archive := regexp.MustCompile(`perl|/apt|libapt|/dpkg|/zoneinfo/(posix|right)|`+without), tar.NewWriter(part)
	require.NoError(t, tarutil.Each(whole, func(header *tar.Header, content io.Reader) error {
		if unwanted.MatchString(header.Name) || (header.Typeflag == tar.TypeLink && unwanted.MatchString(header.Linkname)) {
			return nil
		}
		return tarutil.Write(archive, header, content)
	}))
	require.NoError(t, archive.Close())
	return part.Name()
}

// buildStack makes the snapshot "stack", of a web application, PostgreSQL and Redis. It takes longer than the usual patience in the lab.
func (d *daemon) buildStack(t testing.TB) {
	build := d.command("build", "-f", "compose.yaml", "--tag", "stack", "--memory-mib", "1024",
		"--build-context", "servers=oci-layout://"+stackPart(t, `python|/systemd|libsystemd-`),
		"--build-context", "python=oci-layout://"+stackPart(t, `postgresql|libicu|/systemd|libsystemd-|/usr/s?bin/[^cdpst]`))
	build.Dir = t.TempDir()
	require.NoError(t, os.CopyFS(build.Dir, stackFiles))
	build.Dir += "/testdata/stack"
	log, err := build.CombinedOutput()
	require.NoError(t, err, string(log))
	t.Log(regexp.MustCompile(`(?m)^=> still.*\n`).ReplaceAllString(string(log), ""))
}

// ask sends the web application a request through the guest's published port.
func (b box) ask(t testing.TB, path string) string {
	t.Helper()
	conn, err := b.daemon.Dial(within(t), b.ID, 8000)
	require.NoError(t, err)
	defer conn.Close()
	_, err = fmt.Fprintf(conn, "GET %s HTTP/1.0\r\n\r\n", path)
	require.NoError(t, err)
	reply, err := io.ReadAll(conn)
	require.NoError(t, err)
	_, body, _ := bytes.Cut(reply, []byte("\r\n\r\n"))
	return string(body)
}

func (b box) inService(t testing.TB, service, script string) api.ExecResult {
	t.Helper()
	return b.execWith(t, api.ExecRequest{Service: service, Args: []string{"/bin/sh", "-c", script}})
}

const committedOrders = `/usr/lib/postgresql/15/bin/psql -h localhost -Atc "select string_agg(item, ' ') from orders"`

func TestAComposeStackIsForkedInMidTransaction(t *testing.T) {
	testenv.RequireVMs(t)
	testenv.Slow(t)
	if testenv.InLab() && os.Getenv("FORKD_TEST_LAB_TEMPLATES") == "" {
		t.Skip("slow: FORKD_TEST_LAB_TEMPLATES=1 gives the lab its images")
	}
	d := newDaemon(t)
	d.buildStack(t)
	source := d.childOf(t, "stack")
	require.Equal(t, []string{"cache", "db", "once", "web"}, source.Services)
	require.Equal(t, "shared 1", source.ask(t, "/add/shared"))

	// The lab's one core cannot carry nine stacks, so there they take turns.
	atOnce := 8
	if testenv.InLab() {
		atOnce = 1
		_, err := d.Pause(t.Context(), source.ID)
		require.NoError(t, err)
	}
	for first := 0; first < 8; first += atOnce {
		forks := source.fork(t, atOnce)
		for i, fork := range forks {
			require.Equal(t, fmt.Sprintf("shared own%d 2", first+i), fork.ask(t, fmt.Sprint("/add/own", first+i)))
		}
		for i, fork := range forks {
			action, kept := "/commit", fmt.Sprintf("shared own%d", first+i)
			if (first+i)%2 == 1 {
				action, kept = "/rollback", ""
			}
			require.Equal(t, strings.TrimSpace(kept+" 2"), fork.ask(t, action))
			require.Equal(t, kept+"\n", fork.inService(t, "db", committedOrders).Stdout)
			fork.kill(t)
		}
		t.Log(first+atOnce, "forks have gone their own ways")
	}
	require.Equal(t, "\n", source.inService(t, "db", committedOrders).Stdout, "its transaction is still open")
	require.Equal(t, "shared 1", source.ask(t, "/commit"))

	t.Run("a command has its service's user, directory, variables and limits", func(t *testing.T) {
		require.Equal(t, "/app $5 app.py\n", source.inService(t, "web", "echo $PWD $PRICE *").Stdout)
		require.Equal(t, "postgres\n", source.inService(t, "db", "id -un").Stdout)
		require.Equal(t, "redis-server\n", source.inService(t, "cache", "cat /proc/1/comm").Stdout)
		escape := source.inService(t, "cache", "mount -t tmpfs x /mnt; mknod /tmp/disk b 254 16 && head -c1 /tmp/disk")
		require.Regexp(t, "(?s)permission denied.*not permitted", escape.Stderr)
		late := source.execWith(t, api.ExecRequest{Service: "cache", Args: []string{"sh", "-c", "sleep 777 & wait"}, TimeoutSecs: new(3.0)})
		require.True(t, late.TimedOut)
		require.Equal(t, 1, source.try(t, "pgrep -f 'slee[p] 777'").ExitCode)
		require.Contains(t, source.inService(t, "once", "true").Stderr, `no running service "once". It runs: cache, db, web`)
	})
	t.Run("a session runs in a service", func(t *testing.T) {
		in := func(line string) api.ExecResult {
			return source.execWith(t, api.ExecRequest{Service: "db", Session: "main", Args: []string{line}})
		}
		require.Empty(t, in("cd /etc; sleep 1 &").Stderr)
		require.Equal(t, "/etc\npostgres\npostgres\n", in("pwd; id -un; cat /proc/1/comm").Stdout)
	})
	t.Run("files are the service's, and no link leads out", func(t *testing.T) {
		files := guestFiles{d.Files(source.ID, "").InService("web")}
		files.put(t, "note", "text")
		require.Equal(t, "text", source.inService(t, "web", "python3 -c \"import os; os.symlink('/srv/compose/compose.yaml', 'out')\"; cat note").Stdout)
		_, err := files.tryGet(t, "out")
		require.ErrorIs(t, err, errdefs.NotFound)
		require.Equal(t, "text", d.ok(t, "cp", "--service", "web", source.ID+":/app/note", "-"))
	})
	t.Run("a diff finds a container's files under Docker's directory", func(t *testing.T) {
		require.Contains(t, strings.Join(source.diff(t, api.DiffOptions{Path: "/var/lib/docker/overlay2", Exclude: []string{"postgresql"}}), "\n"), "/diff/app/note")
	})
	t.Run("a restart brings the stack back with its data", func(t *testing.T) {
		restarted, err := d.Restart(t.Context(), source.ID)
		require.NoError(t, err)
		require.Empty(t, restarted.Warning)
		require.Equal(t, "shared 0", source.ask(t, "/list"))
	})
}

func TestPolicyAndSecretsCoverAStacksContainers(t *testing.T) {
	testenv.NotInLab(t)
	testenv.Slow(t)
	w, value := newInternet(t), rand.Text()
	hosts := newSecretHosts(t, w)
	d, python := w.daemon(t, "FORKD_NETWORK=netns", "SSL_CERT_FILE="+hosts.roots), "--build-context=python=oci-layout://"+stackPart(t, `postgresql|libicu|/systemd|libsystemd-`)
	project := writeFiles(t, map[string]string{"compose.yaml": "services:\n  agent: {image: python, command: sleep infinity}"})
	log, err := d.command("build", project, "--tag", "stack", python).CombinedOutput()
	require.NoError(t, err, string(log))
	b := d.spawnFrom(t, "stack", api.ChildOptions{Secrets: apiKey(value), Network: &api.Network{Allow: []string{"api.example.com", "silent.test"}}})[0]
	const fetch = `python3 -c "import os, urllib.request as u; print(u.urlopen(u.Request('https://%s/', headers={'Authorization': os.environ['API_KEY']})).status)"`
	allowed := b.inService(t, "agent", fmt.Sprintf(fetch, "api.example.com"))
	require.Equal(t, "200\n", allowed.Stdout, allowed.Stderr)
	require.Equal(t, "api "+value, hosts.take())
	require.Contains(t, b.inService(t, "agent", fmt.Sprintf(fetch, "other.example.com")).Stderr, "URLError")
	require.Empty(t, hosts.take())
	requireResets(t, w, b, "agent")

	t.Run("a service that fails its check fails the build with its log", func(t *testing.T) {
		project := writeFiles(t, map[string]string{"compose.yaml": `services:
  sick: {image: base, command: sh -c 'echo last words; sleep 999', healthcheck: {test: "false", timeout: 10m, interval: 1s, retries: 1}}`})
		log, _ := d.command("build", project, "--tag", "sick", imageFor(t, "base", busyBox(t))).CombinedOutput()
		require.Regexp(t, `(?s)failed with status 1.*last words.*sick is running \(0\) and unhealthy`, string(log))
	})
}

// BenchmarkStackFork compares the time to a stack's first answer: in a fork, and after a boot and `docker compose up`.
func BenchmarkStackFork(b *testing.B) {
	d := newDaemon(b)
	d.buildStack(b)
	source := d.childOf(b, "stack")
	source.ask(b, "/add/shared")
	toAnswer := func(start func(context.Context) ([]api.Sandbox, error)) func() float64 {
		return func() float64 {
			began := time.Now()
			children, err := start(b.Context())
			child := d.own(b, children, err)[0]
			defer child.kill(b)
			require.NotEmpty(b, child.ask(b, "/list"))
			return time.Since(began).Seconds() * 1000
		}
	}
	compareOver(b, 3, [2]string{"fork", "boot"},
		toAnswer(func(ctx context.Context) ([]api.Sandbox, error) { return d.Fork(ctx, source.ID, api.ChildOptions{}) }),
		toAnswer(func(ctx context.Context) ([]api.Sandbox, error) {
			return d.Spawn(ctx, api.SpawnRequest{SnapshotTag: "stack", ChildOptions: api.ChildOptions{Cold: true}})
		}))
}
