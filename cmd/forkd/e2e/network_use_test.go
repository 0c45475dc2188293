package e2e

import (
	"archive/zip"
	"bytes"
	"fmt"
	"net/http"
	"os"
	"os/exec"
	"path/filepath"
	"regexp"
	"strings"
	"syscall"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/forkd/forkd/bridge/api"
	"github.com/forkd/forkd/core/base/host"
	"github.com/forkd/forkd/core/base/testenv"
)

// packageIndex adds index.test, which has a wheel of the module "answer".
func (w *internet) packageIndex(t testing.TB) {
	const name, info = "answer-1.0-py3-none-any.whl", "answer-1.0.dist-info/"
	var wheel bytes.Buffer
	archive := zip.NewWriter(&wheel)
	for path, content := range map[string]string{
		"answer.py":       "value = 42\n",
		info + "METADATA": "Metadata-Version: 2.1\nName: answer\nVersion: 1.0\n",
		info + "WHEEL":    "Wheel-Version: 1.0\nRoot-Is-Purelib: true\nTag: py3-none-any\n",
		info + "RECORD":   "",
	} {
		file, err := archive.Create(path)
		require.NoError(t, err)
		fmt.Fprint(file, content)
	}
	require.NoError(t, archive.Close())
	serveOn(t, w.listen(t, w.server(t, "index.test")+":80"), func(reply http.ResponseWriter, request *http.Request) {
		if strings.HasSuffix(request.URL.Path, name) {
			_, _ = reply.Write(wheel.Bytes())
		} else {
			fmt.Fprintf(reply, "<!DOCTYPE html><a href=%q>%[1]s</a>", name)
		}
	})
}

func TestPipInstallsFromAnIndex(t *testing.T) {
	testenv.NotInLab(t)
	testenv.Slow(t)
	const install = "pip install --disable-pip-version-check --index-url http://index.test/simple --trusted-host index.test answer"
	onEachNetwork(t, func(t *testing.T, w *internet, d *daemon) {
		w.packageIndex(t)
		// A sandbox and a build take one backend each, since pip is slow under emulation.
		onNetns := strings.HasSuffix(t.Name(), "netns")
		if onNetns || isSoak() {
			b := d.spawnFrom(t, "python", api.ChildOptions{Network: new(allowing("index.test:80"))})[0]
			require.Contains(t, text(b.tryEval(t, "import answer").Error), "ModuleNotFoundError")
			b.sh(t, install)
			require.Equal(t, "42", b.eval(t, "import answer; answer.value"))
		}
		if !onNetns || isSoak() {
			require.NoError(t, failure(d.CreateSnapshot(within(t), api.SnapshotRequest{Tag: "built", From: "python", Run: []string{install}})))
			require.Equal(t, "42", d.childOf(t, "built").eval(t, "import answer; answer.value"))
		}
	})
}

// A guest that has used one backend remembers its gateway, and its card's features.
func TestSnapshotsMoveBetweenNetworks(t *testing.T) {
	testenv.Slow(t)
	testenv.NotInLab(t)
	w := newInternet(t)
	w.website(t)
	d, tag := w.directory(t), "python"
	for _, backend := range []string{"netns", "user", "none", "netns"} {
		d.env = append(d.env, "FORKD_NETWORK="+backend)
		w.onHost(t, d.serve)
		b := d.childOf(t, tag)
		b.eval(t, probes)
		wanted := map[bool]string{true: "unresolved", false: hostAddress + "/"}[backend == "none"]
		require.Equal(t, wanted, b.probe(t, `fetch, "web.test"`), backend)
		tag = b.branch(t)
		require.NoError(t, d.finish())
	}
}

// The user has no variable but forkd's own.
func TestPlainUserBuildsForksAndFetches(t *testing.T) {
	testenv.Slow(t)
	testenv.NotInLab(t)
	const nobody = 65534
	w := newInternet(t)
	w.website(t)
	if testenv.InLab() {
		require.NoError(t, os.Chmod("/dev/net/tun", 0o666))
	}
	if kvm, err := os.Stat("/dev/kvm"); host.CheckKVM() == nil && (err != nil || kvm.Mode()&0o006 != 0o006) {
		t.Skip("the parent was made on KVM, which a stranger may not use on this host")
	}
	// Copies, since the originals may be in a directory that only root can enter.
	home, err := os.MkdirTemp("", "forkd-user-")
	require.NoError(t, err)
	t.Cleanup(func() { require.NoError(t, os.RemoveAll(home)) })
	env := []string{"FORKD_DATA_DIR=" + home + "/data", "FORKD_LISTEN=127.0.0.1:0", "FORKD_HYPERVISOR=" + testenv.Hypervisor(), "FORKD_DNS=" + resolverAddress}
	data := filepath.Join(t.TempDir(), "data")
	require.NoError(t, cloneDir(prepared, data))
	w.output(t, exec.Command("find", data, "-lname", "*/templates/*", "-delete")) // whose images are large
	copies := map[string]string{"data": data, "forkd": testenv.Program("forkd"), "forkd-agent": testenv.Program("forkd-agent")}
	if program, err := host.FindProgram(os.Getenv("FORKD_FIRECRACKER"), "firecracker"); err == nil {
		copies["firecracker"], env = program, append(env, "FORKD_FIRECRACKER="+home+"/firecracker")
	}
	for name, original := range copies {
		w.output(t, exec.Command("cp", "-rL", "--sparse=always", original, home+"/"+name))
	}
	require.NoError(t, exec.Command("chown", "-R", fmt.Sprintf("%d:%d", nobody, nobody), home).Run())
	forkd := func(args ...string) string {
		cmd := exec.Command(home+"/forkd", args...)
		cmd.Env, cmd.Dir = env, home
		cmd.SysProcAttr = &syscall.SysProcAttr{Credential: &syscall.Credential{Uid: nobody, Gid: nobody}}
		return w.output(t, cmd)
	}
	t.Cleanup(func() { forkd("stop", "--kill") })

	require.Regexp(t, `ok +network +user`, forkd("doctor"))
	source := forkd("fork")
	forkd("eval", source, probes)
	child := forkd("fork", source)
	require.Equal(t, fmt.Sprintf("('%s/', 'ok')", hostAddress), forkd("eval", child, `fetch("web.test"), attempt(ping, "web.test")`))
	if !testenv.InLab() {
		forkd("snapshot", "--tag", "mine", "--run", "echo by nobody >/made")
		require.Equal(t, "by nobody", forkd("run", "--tag", "mine", "--", "cat", "/made"))
	}
}

// output runs a command on the host, which must succeed.
func (w *internet) output(t testing.TB, cmd *exec.Cmd) string {
	t.Helper()
	var stdout, stderr strings.Builder
	cmd.Stdout, cmd.Stderr = &stdout, &stderr
	w.onHost(t, cmd.Start)
	require.NoError(t, cmd.Wait(), "%s\n%s%s", cmd, &stdout, &stderr)
	return strings.TrimSpace(stdout.String())
}

func TestNetworkManualsExamples(t *testing.T) {
	testenv.NotInLab(t)
	page, err := os.ReadFile("../../../docs/reference/network.md")
	require.NoError(t, err)
	require.NotContains(t, string(page), "```python", "only shell examples are run")
	w := newInternet(t)
	for _, name := range []string{"example.com", "example.org"} {
		serveOn(t, w.listen(t, w.server(t, name)+":80"), func(reply http.ResponseWriter, _ *http.Request) { fmt.Fprintln(reply, "this is", name) })
	}
	d := w.daemon(t)
	var shown string
	for _, example := range regexp.MustCompile("(?s)```sh\n(.*?)```").FindAllSubmatch(page, -1) {
		cmd := exec.Command("sh", "-ec", string(example[1]))
		cmd.Env = append(d.command().Env, "PATH="+testenv.Program("")+":"+os.Getenv("PATH"))
		shown += w.output(t, cmd)
	}
	require.Contains(t, shown, "this is example.com")
	require.NotContains(t, shown, "this is example.org")
	require.Regexp(t, `dns .*example\.org .*not in allow`, shown)
}
