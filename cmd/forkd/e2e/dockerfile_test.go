package e2e

import (
	"archive/tar"
	"bytes"
	"compress/gzip"
	"crypto/sha256"
	"encoding/json"
	"fmt"
	"io"
	"net/http"
	"os"
	"os/exec"
	"path"
	"path/filepath"
	"regexp"
	"slices"
	"strings"
	"sync"
	"testing"

	imagename "github.com/google/go-containerregistry/pkg/name"
	v1 "github.com/google/go-containerregistry/pkg/v1"
	"github.com/google/go-containerregistry/pkg/v1/mutate"
	"github.com/google/go-containerregistry/pkg/v1/tarball"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/forkd/forkd/bridge/api"
	"github.com/forkd/forkd/core/base/tarutil"
	"github.com/forkd/forkd/core/base/testenv"
	"github.com/forkd/forkd/core/image/oci/ocitest"
)

// busyBox is an image with the host's static BusyBox, and the user app.
func busyBox(t testing.TB) v1.Image {
	program := testenv.BusyBox(t)
	content, err := os.ReadFile(program)
	require.NoError(t, err)
	applets, err := exec.Command(program, "--list").Output()
	require.NoError(t, err)
	var entries []ocitest.Entry
	for _, dir := range []string{"bin", "etc", "home", "root", "var", "var/old", "usr", "usr/bin"} {
		entries = append(entries, ocitest.Entry{Header: tar.Header{Name: dir, Typeflag: tar.TypeDir, Mode: 0o755}})
	}
	entries = append(entries, ocitest.File("bin/busybox", string(content)), ocitest.File("var/old/file", "old"),
		ocitest.Entry{Header: tar.Header{Name: "tmp", Typeflag: tar.TypeDir, Mode: 0o1777}},
		ocitest.Entry{Header: tar.Header{Name: "home/app", Typeflag: tar.TypeDir, Mode: 0o750, Uid: 1001, Gid: 1002}},
		ocitest.File("etc/passwd", "root:x:0:0::/root:/bin/sh\napp:x:1001:1002::/home/app:/bin/sh\n"), ocitest.File("etc/group", "root:x:0:\napp:x:1002:\nstaff:x:50:\nextra:x:60:app\n"))
	for applet := range strings.FieldsSeq(strings.ReplaceAll(string(applets), "busybox\n", "")) {
		entries = append(entries, ocitest.Link("bin/"+applet, "busybox"))
	}
	return ocitest.Image(t, v1.Config{Env: []string{"PATH=/bin:/usr/bin", "WORD=image"}, Cmd: []string{"sh"}}, layerOf(t, entries...))
}

// imageFor returns the flag by which an image takes the place of a name.
func imageFor(t testing.TB, name string, image v1.Image) string {
	return "--build-context=" + name + "=oci-layout://" + ocitest.Layout(t, map[string]v1.Image{name: image})
}

func dockerContext(t testing.TB) string {
	bundle := ocitest.Tar(t, ocitest.Entry{Header: tar.Header{Name: "pkg", Typeflag: tar.TypeDir, Mode: 0o750, Uid: 5, Gid: 6}},
		ocitest.Entry{Header: tar.Header{Name: "pkg/file", Mode: 0o640, Uid: 5, Gid: 6}, Content: "packed"}, ocitest.Link("pkg/link", "file"))
	var compressed bytes.Buffer
	writer := gzip.NewWriter(&compressed)
	_, err := writer.Write(bundle)
	require.NoError(t, err)
	require.NoError(t, writer.Close())
	dir := writeFiles(t, map[string]string{
		"one.txt": "1", "two.txt": "2", "with space.txt": "3", "run.sh": "#!/bin/sh", "private.key": "sesame", "private/note": "mine", "not-a.tar": "text",
		"src/main.py": "main", "src/lib/a.py": "a", "src/lib/b.pyc": "ignored", "src/.hidden": "dot", "links/file": "target",
		"logs/old.log": "ignored", "logs/keep.log": "kept", ".env": "ignored", ".dockerignore": "# none of these\n.env\n**/*.pyc\nlogs\n!logs/keep.log\nDockerfile*\n",
		"bundle.tar": string(bundle), "bundle.tar.gz": compressed.String(),
	})
	for name, mode := range map[string]os.FileMode{"one.txt": 0o644, "two.txt": 0o664, "run.sh": 0o755, "private.key": 0o600, "private": 0o700, "src": 0o755, "src/lib": 0o775, "logs": 0o755} {
		require.NoError(t, os.Chmod(filepath.Join(dir, name), mode))
	}
	for name, target := range map[string]string{"link-to-file": "one.txt", "link-to-dir": "src", "links/near": "file", "links/absolute": "/etc/passwd", "links/dangling": "none"} {
		require.NoError(t, os.Symlink(target, filepath.Join(dir, name)))
	}
	require.NoError(t, os.Mkdir(filepath.Join(dir, "src/empty"), 0o755))
	return dir
}

// runtimesOwn matches what the agent adds to a guest, as a container runtime adds its own.
var runtimesOwn = regexp.MustCompile(`^(\.|dev|proc|sys|tmp|run|run/(lock|shm|forkd.*)|etc|etc/(hosts|hostname|resolv\.conf|machine-id|mtab))$`)

// describeFiles returns each file's kind, mode, owner and content, by its path.
func describeFiles(t testing.TB, archive io.Reader) map[string]string {
	files := map[string]string{}
	require.NoError(t, tarutil.Each(archive, func(header *tar.Header, content io.Reader) error {
		name := path.Clean(header.Name)
		data, err := io.ReadAll(content)
		if len(data) > 1000 {
			data = fmt.Appendf(nil, "%x", sha256.Sum256(data))
		}
		if header.Typeflag == tar.TypeSymlink {
			header.Mode = 0o777
		}
		if header.Typeflag == tar.TypeLink {
			files[name] = files[path.Clean(header.Linkname)]
		} else if !runtimesOwn.MatchString(name) {
			files[name] = fmt.Sprintf("%c %o %d:%d %s%q", header.Typeflag, header.Mode&0o7777, header.Uid, header.Gid, header.Linkname, data)
		}
		return err
	}))
	return files
}

// configOf leaves out what means nothing on Linux, or what Docker fills in for a container all the same.
func configOf(t testing.TB, encoded []byte) (config map[string]any) {
	require.NoError(t, json.Unmarshal(encoded, &config))
	for key, value := range config {
		if value == nil || key == "ArgsEscaped" || (key == "WorkingDir" && value == "/") {
			delete(config, key)
		}
	}
	return config
}

// dockerHost is a sandbox of the template docker that has the images.
func (d *daemon) dockerHost(t testing.TB, images map[string]v1.Image) box {
	b := d.childOf(t, "docker")
	saved, err := os.ReadFile(ocitest.Save(t, images))
	require.NoError(t, err)
	b.filesAs("").put(t, "/saved.tar", string(saved))
	b.sh(t, "docker load --input /saved.tar")
	return b
}

func TestDockerfilesGiveWhatDockerBuilds(t *testing.T) {
	testenv.NotInLab(t)
	testenv.Slow(t)
	text, err := os.ReadFile("testdata/dockerfiles.txt")
	require.NoError(t, err)
	cases, context, d := strings.Split(string(text), "\n== ")[1:], dockerContext(t), newDaemon(t)
	require.GreaterOrEqual(t, len(cases), 30)
	var names []string
	flagsOf := map[string][]string{}
	// Docker takes minutes for them under emulation, so only `make soak` has all.
	for some := range slices.Chunk(cases, soakOr(1, 4)) {
		title, dockerfile, _ := strings.Cut(some[len(some)-1], "\n")
		name := strings.Fields(title)[0]
		names, flagsOf[name] = append(names, name), strings.Fields(title)[1:]
		require.NoError(t, os.WriteFile(filepath.Join(context, "Dockerfile."+name), []byte(dockerfile+"\n"), 0o644))
	}
	base, tools := busyBox(t), ocitest.Image(t, v1.Config{}, layerOf(t,
		ocitest.Entry{Header: tar.Header{Name: "opt/tool", Mode: 0o711, Uid: 3}, Content: "tool"}, ocitest.Link("opt/other", "/opt/tool")))
	docker, standIns := d.dockerHost(t, map[string]v1.Image{"base": base, "tools": tools}), []string{imageFor(t, "base", base), imageFor(t, "tools", tools)}
	packed, err := exec.Command("tar", "-C", context, "-c", ".").Output()
	require.NoError(t, err)
	docker.filesAs("").put(t, "/context.tar", string(packed))
	// One at a time: buildx gives up on a Docker that is busy with others under emulation.
	script := "set -e; mkdir /context; cd /context; tar -xpf /context.tar\n"
	for _, name := range names {
		script += fmt.Sprintf("docker build --quiet --network none -t %s -f Dockerfile.%[1]s %s .\n", name, strings.Join(flagsOf[name], " "))
	}
	script += "docker save -o /saved.tar " + strings.Join(names, " ")
	dockerBuilds := sync.OnceValues(func() (api.ExecResult, error) {
		return d.Exec(t.Context(), docker.ID, api.ExecRequest{Args: shell(script), TimeoutSecs: new(2400.0)})
	})
	go dockerBuilds() //nolint:errcheck // the second call has the outcome
	for _, name := range names {
		build := d.command(slices.Concat([]string{"build", "-f", "Dockerfile." + name, "--tag", name}, flagsOf[name], standIns)...)
		build.Dir = context
		log, err := build.CombinedOutput()
		assert.NoError(t, err, string(log))
	}
	result, err := dockerBuilds()
	require.NoError(t, err)
	require.Zero(t, result.ExitCode, result.Stderr)
	saved := docker.filesAs("").get(t, "/saved.tar")

	for _, name := range names {
		t.Run(name, func(t *testing.T) {
			tag, err := imagename.NewTag(name)
			require.NoError(t, err)
			reference, err := tarball.Image(func() (io.ReadCloser, error) { return io.NopCloser(strings.NewReader(saved)), nil }, &tag)
			require.NoError(t, err)
			child := d.childOf(t, name)
			defer child.kill(t)
			root, err := d.Files(child.ID, "0").Archive(within(t), "/")
			require.NoError(t, err)
			defer root.Close()
			wanted, got := describeFiles(t, mutate.Extract(reference)), describeFiles(t, root)
			require.NotEmpty(t, wanted)
			for name, file := range wanted {
				assert.Equal(t, file, got[name], name)
				delete(got, name)
			}
			assert.Empty(t, got)

			var theirs struct{ Config json.RawMessage }
			raw, err := reference.RawConfigFile()
			require.NoError(t, err)
			require.NoError(t, json.Unmarshal(raw, &theirs))
			ours, err := json.Marshal(d.info(t, name).ImageConfig)
			require.NoError(t, err)
			assert.Equal(t, configOf(t, theirs.Config), configOf(t, ours))
		})
	}
}

func TestAGuestIsLikeAContainerOfItsImage(t *testing.T) {
	testenv.NotInLab(t)
	testenv.Slow(t)
	const probe = `id; umask; echo $HOME $PATH ${HOSTNAME:+named}; test "$(cat /etc/hostname)" = "$(hostname)" && hostname -i >/dev/null && echo resolves
		for file in null zero full random urandom tty ptmx shm pts mqueue fd/ stdin; do stat -Lc "%n %a %t:%T" /dev/$file; done
		stat -c %a /tmp; readlink /etc/mtab; grep -E '^Sig(Blk|Ign)' /proc/self/status; cat /proc/self/oom_score_adj
		ulimit -s; ulimit -f; ulimit -t; ulimit -v; ulimit -l; test $(ulimit -n) -ge 65536 && echo many files
		cd /proc/sys/net/ipv4; cat ip_unprivileged_port_start ping_group_range ip_local_port_range ../core/somaxconn; ping -c1 localhost >/dev/null && echo pings`
	d, image := newDaemon(t), busyBox(t)
	docker := d.dockerHost(t, map[string]v1.Image{"base": image})
	d.ok(t, "from-image", ocitest.Save(t, map[string]v1.Image{"base": image}), "--tag", "plain")
	guest := d.childOf(t, "plain")
	for _, user := range []string{"root", "app", "app:staff", "4321"} {
		container := docker.execWith(t, api.ExecRequest{Args: []string{"docker", "run", "--rm", "--user", user, "base", "sh", "-c", probe}})
		require.Contains(t, container.Stdout, "resolves", container.Stderr)
		assert.Equal(t, container.Stdout, guest.execWith(t, api.ExecRequest{Args: []string{"sh", "-c", probe}, User: user}).Stdout, user)
	}
	require.Contains(t, docker.sh(t, "modprobe --verbose fs-xfs; modprobe ext4; cat /proc/filesystems"), "\txfs", "kmod reads the indexes")
}

func TestARebuildRepeatsOnlyTheStepsFromAnEdit(t *testing.T) {
	testenv.SlowInLab(t)
	d, base := newDaemon(t), imageFor(t, "base", busyBox(t))
	project := writeFiles(t, map[string]string{"tool.txt": "tool", "app.txt": "first", "unused.txt": "", "Dockerfile": `FROM base AS builder
COPY tool.txt /
RUN --mount=type=secret,id=key,env=KEY echo ${#KEY} >>/tool.txt
FROM base
COPY --from=builder /tool.txt /srv/
WORKDIR /srv
COPY app.txt .
RUN cat app.txt tool.txt >index.html
USER app
HEALTHCHECK CMD wget -qO- localhost
CMD ["httpd", "-f"]
`})
	const secret = "a-secret-of-21-bytes."
	d.env = append(d.env, "KEY="+secret)
	build := func() string {
		built := d.forkd("build", project, "--tag", "app", base, "--entrypoint", "--secret", "id=key,env=KEY")
		require.Zero(t, built.status, built.stderr)
		return built.stderr
	}
	edit := func(name, content string) {
		require.NoError(t, os.WriteFile(filepath.Join(project, name), []byte(content), 0o644))
	}
	require.Equal(t, "dddcdddd", stepsIn(build()))
	edit("unused.txt", "changed")
	require.Contains(t, build(), "app is up to date")
	require.NoError(t, d.finish())
	require.NoError(t, d.serve())
	edit("app.txt", "second")
	require.Equal(t, "ccccccdd", stepsIn(build()))

	served := d.childOf(t, "app").execWith(t, api.ExecRequest{Args: []string{"sh", "-c", "wget -qO- localhost; ps -o user,args | grep '[h]ttpd' | head -1"}})
	require.Equal(t, []string{"secondtool21", "app", "httpd", "-f"}, strings.Fields(served.Stdout), served.Stderr)
	require.Empty(t, search(t, d.dir, secret))
}

func TestAddDownloadsThroughTheGuestsNetwork(t *testing.T) {
	testenv.NotInLab(t)
	testenv.Slow(t)
	w, content := newInternet(t), make(chan string, 4)
	serveOn(t, w.listen(t, w.server(t, "files.test")+":80"), func(reply http.ResponseWriter, _ *http.Request) { fmt.Fprint(reply, <-content) })
	d, base := w.daemon(t, "FORKD_NETWORK=user"), imageFor(t, "base", busyBox(t))
	build := func(line, served string) outcome {
		content <- served
		return d.forkd("build", writeFiles(t, map[string]string{"Dockerfile": "FROM base\n" + line}), "--tag", "app", base)
	}
	require.Equal(t, "dd", stepsIn(build("ADD http://files.test/v1/data /srv/", "one").stderr))
	require.Equal(t, "cc", stepsIn(build("ADD http://files.test/v1/data /srv/", "one").stderr))
	require.Equal(t, "cd", stepsIn(build("ADD http://files.test/v1/data /srv/", "two").stderr))
	files := d.childOf(t, "app").filesAs("")
	require.Equal(t, []any{"two", uint32(0o600)}, []any{files.get(t, "/srv/data"), files.entry(t, "/srv/data").Mode})
	require.Contains(t, build("ADD --checksum=sha256:"+strings.Repeat("0", 64)+" http://files.test/data /", "two").stderr, "line 2: the download has the digest")
}
