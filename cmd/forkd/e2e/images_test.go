package e2e

import (
	"archive/tar"
	"bytes"
	"cmp"
	"crypto/sha256"
	"fmt"
	"io/fs"
	"math"
	"math/rand/v2"
	"os"
	"path/filepath"
	"strings"
	"syscall"
	"testing"

	v1 "github.com/google/go-containerregistry/pkg/v1"
	"github.com/stretchr/testify/require"
	"golang.org/x/sync/errgroup"

	"github.com/forkd/forkd/bridge/api"
	"github.com/forkd/forkd/bridge/client"
	"github.com/forkd/forkd/core/base/testenv"
	"github.com/forkd/forkd/core/errdefs"
	"github.com/forkd/forkd/core/guest"
	"github.com/forkd/forkd/core/image/oci/ocitest"
)

var registryLogin = &api.RegistryAuth{Username: ocitest.Username, Password: ocitest.Password}

// remote is a client of the daemon that has no part in its data directory.
func (d *daemon) remote(t testing.TB, env ...string) *daemon {
	return &daemon{dir: t.TempDir(), env: append([]string{"FORKD_URL=" + d.URL(), "FORKD_TOKEN=" + d.token(), "DOCKER_CONFIG=" + t.TempDir()}, env...)}
}

// probeEntries give an image one program, the host's dash under a name that nothing looks for.
func probeEntries(t testing.TB) (entries []ocitest.Entry) {
	for inImage, onHost := range map[string]string{"opt/tools/probe": "/bin/dash", "lib/x86_64-linux-gnu/libc.so.6": "", "lib64/ld-linux-x86-64.so.2": ""} {
		content, err := os.ReadFile(cmp.Or(onHost, "/"+inImage))
		require.NoError(t, err)
		entries = append(entries, ocitest.File(inImage, string(content)))
	}
	return entries
}

func layerOf(t testing.TB, entries ...ocitest.Entry) v1.Layer {
	return ocitest.Layer(t, ocitest.Tar(t, entries...))
}

func TestImageFromARegistryAFileAndALayout(t *testing.T) {
	testenv.SlowInLab(t)
	file, outside := ocitest.File, t.TempDir()
	directory := func(name string, mode int64, owner int) ocitest.Entry {
		return ocitest.Entry{Header: tar.Header{Name: name, Typeflag: tar.TypeDir, Mode: mode, Uid: owner, Gid: owner}}
	}
	image := ocitest.Image(t, v1.Config{Env: []string{"PATH=/opt/tools", "WORD=first", "WORD=image"}, WorkingDir: "/srv/app", User: "1234:5678"},
		layerOf(t, append(probeEntries(t),
			directory("tmp", 0o1777, 0), file("tmp/seed", "seed"), directory("run/service", 0o750, 70), file("etc/hosts", "the image's"), file("dev/null", "no device"),
			file("data/gone", "1"), file("data/stays", "1"), file("opaque/old", "1"), ocitest.Link("escape", outside))...),
		layerOf(t,
			file("data/.wh.gone", ""), file("opaque/new", "2"), file("opaque/.wh..wh..opq", ""), file("escape/written", "2"),
			ocitest.Entry{Header: tar.Header{Name: "data/owned", Mode: 0o4750, Uid: 1234, Gid: 99}},
			ocitest.Entry{Header: tar.Header{Name: "data/hard", Typeflag: tar.TypeLink, Linkname: "data/stays"}}))
	d, registry := newDaemon(t), ocitest.NewRegistry(t)
	reference, user := registry.Push(t, "team/app:1", image), d.remote(t)

	user.exitsWith(t, 1, "the registry refused access (401)", "from-image", reference, "--tag", "app")
	built := user.forkdWithInput(ocitest.Password+"\r\n", "from-image", reference, "--tag", "app", "--username", ocitest.Username, "--password-stdin")
	require.Equal(t, "app\n", built.stdout, built.stderr)
	require.Contains(t, built.stderr, "[2/2] layer sha256:")
	child := d.childOf(t, "app")
	files := child.filesAs("0")

	t.Run("commands have its ENV, WORKDIR and USER, with no shell and no passwd", func(t *testing.T) {
		script := `echo >/dev/null >made >/tmp/made; echo $WORD $PWD; while read name id rest; do case $name in [UG]id:) echo $id; esac; done </proc/self/status`
		result := child.execWith(t, api.ExecRequest{Args: []string{"probe", "-ec", script}})
		require.Equal(t, "image /srv/app\n1234\n5678\n", result.Stdout, result.Stderr)
		require.Contains(t, text(child.tryEval(t, "1").Error), "needs Python")
		require.Contains(t, child.execWith(t, api.ExecRequest{Args: guest.Shell("true")}).Stderr, "this image has no shell")
		_, err := d.CreateSnapshot(within(t), api.SnapshotRequest{Tag: "scripted", From: "app", Run: []string{"true"}})
		require.ErrorContains(t, err, "needs a shell, and the image has no /bin/sh")
	})
	t.Run("whiteouts, owners and links hold", func(t *testing.T) {
		require.ElementsMatch(t, []string{"stays", "owned", "hard"}, files.names(t, "/data"))
		require.Equal(t, []string{"new"}, files.names(t, "/opaque"))
		owned := files.entry(t, "/data/owned")
		require.Equal(t, []any{"1234", "99", uint32(0o4750)}, []any{owned.Owner, owned.Group, owned.Mode})
		require.Equal(t, "1", files.get(t, "/data/hard"))
	})
	t.Run("its /tmp and /run are kept, and the guest's own files stay the guest's", func(t *testing.T) {
		require.Equal(t, "seed", files.get(t, "/tmp/seed"))
		require.Contains(t, files.get(t, "/etc/hosts"), child.ID)
		require.Equal(t, "70", files.entry(t, "/run/service").Owner)
	})
	t.Run("a link leads nowhere on the host", func(t *testing.T) {
		require.Equal(t, "2", files.get(t, outside+"/written"))
		require.Empty(t, entries(t, outside))
	})
	t.Run("the same image from a layout or by saved credentials is up to date", func(t *testing.T) {
		layout := ocitest.Layout(t, map[string]v1.Image{"app": image, "other": ocitest.Image(t, v1.Config{})})
		require.Contains(t, user.forkd("from-image", layout, "--image-name", "app", "--tag", "app").stderr, "app is up to date")
		saved := writeFiles(t, map[string]string{"config.json": fmt.Sprintf(`{"auths": {%q: {"registrytoken": %q}}}`, registry.Host, ocitest.Token)})
		require.Contains(t, d.remote(t, "DOCKER_CONFIG="+saved).forkd("from-image", reference, "--tag", "app").stderr, "app is up to date")
	})
	t.Run("a docker save file shares its layers, and is not kept", func(t *testing.T) {
		again := user.forkd("from-image", ocitest.Save(t, map[string]v1.Image{"app": image}), "--tag", "again")
		require.Equal(t, 2, strings.Count(again.stderr, "(cached)"), again.stderr)
		require.Len(t, entries(t, d.dir+"/layers"), 1+1+2+2, "python, the modules, the image, and the two boots")
		require.Empty(t, entries(t, d.dir+"/uploads"))
		require.Zero(t, d.info(t, "again").ChainDepth)
	})
	t.Run("the layers go with the last tag, and no credential stays", func(t *testing.T) {
		child.kill(t)
		user.ok(t, "rmi", "app")
		require.Len(t, entries(t, d.dir+"/layers"), 1+1+2+1)
		user.ok(t, "rmi", "again")
		require.Len(t, entries(t, d.dir+"/layers"), 1)
		store, err := os.ReadFile(d.dir + "/store.db")
		require.NoError(t, err)
		require.NotRegexp(t, ocitest.Password+"|"+ocitest.Token, d.log()+built.stderr+string(store))
	})
}

func TestBadLayersAreRefusedAndNotCached(t *testing.T) {
	testenv.NotInLab(t)
	testenv.Slow(t)
	d, good := newDaemon(t), ocitest.Tar(t, ocitest.File("a", "the true content"))
	config := fmt.Sprintf(`{"rootfs": {"diff_ids": ["sha256:%x"]}}`, sha256.Sum256(good))
	for cause, layer := range map[string][]byte{
		"its digest is":                            ocitest.Tar(t, ocitest.File("a", "another")),
		"fit on the guest's disk of 64 MiB":        ocitest.Tar(t, ocitest.File("a", noiseText(63<<20))),
		"does not fit on the guest's disk of 64 M": ocitest.Tar(t, ocitest.File("a", strings.Repeat("\x00", 65<<20))),
	} {
		saved := ocitest.Tar(t, ocitest.File("manifest.json", `[{"Config": "c", "Layers": ["l"]}]`), ocitest.File("c", config), ocitest.File("l", string(layer)))
		upload, err := d.Upload(within(t), bytes.NewReader(saved))
		require.NoError(t, err)
		_, err = d.CreateSnapshot(within(t), api.SnapshotRequest{Tag: "bad", Image: "upload:" + upload, DiskMiB: new(int64(64))})
		require.ErrorIs(t, err, errdefs.Invalid, cause)
		require.ErrorContains(t, err, cause)
		require.Empty(t, d.leftovers())
		require.Len(t, entries(t, d.dir+"/layers"), 1)
	}
}

// someFiles has sizes spread as those of a distribution are: most small, a few large.
func someFiles(directory string, seed byte, bytes int) (entries []ocitest.Entry) {
	source := rand.NewChaCha8([32]byte{seed})
	for random := rand.New(source); bytes > 0; {
		content := make([]byte, min(bytes, 200+int(4000*math.Exp(1.8*random.NormFloat64()))))
		_, _ = source.Read(content)
		entries, bytes = append(entries, ocitest.File(fmt.Sprintf("%s/%d/%d", directory, len(entries)/10, len(entries)), string(content))), bytes-len(content)
	}
	return entries
}

// bytesBesideMemory is what the data directory takes on the host's disk, but for the files of guests' memory.
func (d *daemon) bytesBesideMemory(t testing.TB) (beside, memory int64) {
	require.NoError(t, filepath.WalkDir(d.dir, func(path string, entry fs.DirEntry, err error) error {
		if err != nil || path == d.dir+"/run" { // which has the storage helper's views
			return cmp.Or(err, fs.SkipDir)
		}
		var stat syscall.Stat_t
		if err = syscall.Lstat(path, &stat); entry.Name() == "memory" {
			memory += stat.Blocks * 512
		} else {
			beside += stat.Blocks * 512
		}
		return err
	}))
	return beside, memory
}

func TestImagesStoreTheirBaseOnce(t *testing.T) {
	testenv.NotInLab(t)
	testenv.Slow(t)
	count, d, registry := soakOr(20, 2), newDaemon(t), ocitest.NewRegistry(t)
	var content int64
	counted := func(entries []ocitest.Entry) v1.Layer {
		archive := ocitest.Tar(t, entries...)
		content += int64(len(archive))
		return ocitest.Layer(t, archive)
	}
	base := []v1.Layer{counted(someFiles("usr", 100, 48<<20)), counted(someFiles("opt", 101, 16<<20))}
	references := make([]string, count)
	for i := range references {
		own := counted(append(someFiles("task", byte(i), 1<<20), ocitest.File("task/number", fmt.Sprint(i))))
		references[i] = registry.Push(t, fmt.Sprint("task:", i), ocitest.Image(t, v1.Config{}, base[0], base[1], own))
	}
	// All images share the kernel's modules, which the first stores.
	d.ok(t, "from-image", ocitest.Save(t, map[string]v1.Image{"tiny": ocitest.Image(t, v1.Config{}, layerOf(t, ocitest.File("file", "")))}), "--tag", "tiny")
	before, memoryBefore := d.bytesBesideMemory(t)
	var builds errgroup.Group
	for i, reference := range references {
		builds.Go(func() error {
			_, err := d.CreateSnapshot(t.Context(), api.SnapshotRequest{Tag: fmt.Sprint("task", i), Image: reference, RegistryAuth: registryLogin})
			return err
		})
	}
	require.NoError(t, builds.Wait())

	after, memory := d.bytesBesideMemory(t)
	ratio := float64(after-before) / float64(content)
	t.Logf("%d images with %.1f MiB of layers take %.1f MiB, %.2f times that, and %.1f MiB of memory each",
		count, float64(content)/(1<<20), float64(after-before)/(1<<20), ratio, float64(memory-memoryBefore)/float64(count<<20))
	require.LessOrEqual(t, ratio, 1.3)
	require.Less(t, float64(registry.BlobBytes.Load()), 1.1*float64(content), "each layer is downloaded once")
	require.Less(t, (memory-memoryBefore)/int64(count), int64(256<<20), "memory is sparse")

	require.NoError(t, d.DeleteSnapshot(within(t), "task0", client.DeleteOptions{}))
	last := d.childOf(t, fmt.Sprint("task", count-1))
	branched := d.childOf(t, last.branch(t)).filesAs("")
	require.Equal(t, fmt.Sprint(count-1), branched.get(t, "/task/number"))
	require.Equal(t, someFiles("usr", 100, 48<<20)[0].Content, branched.get(t, "/usr/0/0"))
}

func TestImageKeepsItsLayersThroughCompactionAndAPack(t *testing.T) {
	testenv.Slow(t)
	testenv.NotInLab(t)
	d := newDaemon(t, "FORKD_STORAGE=files", "FORKD_COMPACT_DEPTH=1")
	image := ocitest.Image(t, v1.Config{Env: []string{"PATH=/bin"}},
		layerOf(t, append(probeEntries(t), ocitest.Link("bin/sh", "/opt/tools/probe"))...), layerOf(t, ocitest.File("large", noiseText(16<<20))))
	project := writeFiles(t, map[string]string{"forkd.toml": fmt.Sprintf("image = %q\nrun = ['echo 1 >>/log', 'echo 2 >>/log', 'echo 3 >>/log']",
		ocitest.Save(t, map[string]v1.Image{"app": image}))})
	before, _ := d.bytesBesideMemory(t)
	d.ok(t, "build", project, "--tag", "app")
	eventually(t, "the chain is short", func() bool { return d.info(t, "app").ChainDepth == 1 })
	after, _ := d.bytesBesideMemory(t)
	require.Less(t, after-before, int64(48<<20), "it and the modules have 16 MiB each, and neither is copied")

	pack := t.TempDir() + "/pack"
	d.ok(t, "pack", "--tag", "app", "-o", pack)
	d.ok(t, "rmi", "app")
	require.Len(t, entries(t, d.dir+"/layers"), 1)
	d.ok(t, "unpack", pack)
	require.Equal(t, 1, d.info(t, "app").ChainDepth)
	files := d.childOf(t, "app").filesAs("")
	require.Equal(t, "1\n2\n3\n", files.get(t, "/log"))
	require.True(t, noiseText(16<<20) == files.get(t, "/large"))
}
