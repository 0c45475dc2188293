package e2e

import (
	"fmt"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/forkd/forkd/bridge/api"
	"github.com/forkd/forkd/core/base/testenv"
	"github.com/forkd/forkd/core/errdefs"
)

func (b box) diff(t testing.TB, options api.DiffOptions) (lines []string) {
	changes, err := b.daemon.Diff(within(t), b.ID, options)
	require.NoError(t, err)
	for _, change := range changes {
		lines = append(lines, change.Change+" "+change.Path)
	}
	return lines
}

const describeDir = `cd /srv/app; find . -printf '%p %y %m %u %l\n' | sort; find . -type f | sort | xargs md5sum`

func TestAForksChangesAreListedAndMerged(t *testing.T) {
	parent := shared.one(t)
	parent.sh(t, "mkdir -p /srv/app/old; cd /srv/app; seq 9 >text; : >old/gone; : >tool; echo '*.log' >.gitignore")
	child := parent.fork(t, 1)[0]
	child.sh(t, `cd /srv/app; sed -i 9d text; rm -r old; chmod +x tool; ln -s text link; printf '\0' >binary; chown user binary; : >a.log`)
	parent.sh(t, "sed -i 1d /srv/app/text")
	vmms := len(shared.vmms())
	require.Equal(t, []string{
		"added /srv/app/binary", "added /srv/app/link", "deleted /srv/app/old/gone", "modified /srv/app/text", "modified /srv/app/tool",
	}, child.diff(t, api.DiffOptions{}))
	result, err := shared.Merge(within(t), parent.ID, api.MergeRequest{From: child.ID, Path: "/srv/app"})
	require.NoError(t, err)
	require.Len(t, result.Applied, 5)
	require.Equal(t, child.sh(t, "cd /srv/app; rm a.log; sed -i 1d text; "+describeDir), parent.sh(t, describeDir))
	require.Len(t, shared.vmms(), vmms)
}

func TestWritesThroughAMappingAreListedAndMerged(t *testing.T) {
	parent := shared.one(t)
	parent.eval(t, `import os
os.mkdir("/srv/app")
maps = {name: np.memmap("/srv/app/" + name, mode="w+", shape=4) for name in ("child", "unmapped", "parent", "same")}
for m in maps.values(): m[:] = 1
del m`)
	children := parent.fork(t, 2)
	child, sibling := children[0], children[1]
	child.eval(t, `maps["child"][0] = maps["unmapped"][0] = 2; maps["child"].flush(); os.sync(); del maps["unmapped"]`)
	want := []string{"modified /srv/app/child", "modified /srv/app/unmapped"}
	require.Equal(t, want, child.diff(t, api.DiffOptions{Path: "/srv/app"}))
	sibling.eval(t, "maps.clear()")
	require.Equal(t, want, child.diff(t, api.DiffOptions{Path: "/srv/app", Against: sibling.ID}))

	// The source of a fork writes on through the same pages.
	parent.eval(t, `maps["parent"][0] = 3; del maps["parent"]`)
	require.NoError(t, failure(shared.Merge(within(t), sibling.ID, api.MergeRequest{From: parent.ID, Path: "/srv/app"})))
	const contents = `[np.fromfile("/srv/app/" + name, "u1")[:2].tolist() for name in ("child", "unmapped", "parent")]`
	require.Equal(t, "[[1, 1], [1, 1], [3, 1]]", sibling.eval(t, contents))

	// The target's own mapping still is the file.
	require.NoError(t, failure(shared.Merge(within(t), parent.ID, api.MergeRequest{From: child.ID, Path: "/srv/app"})))
	require.Equal(t, "[[2, 4], [2, 1], [3, 1]]", parent.eval(t, `maps["child"][1] = 4; `+contents))
}

func TestDiffSeesWritesThatLeaveTheTimesAlone(t *testing.T) {
	testenv.NotInLab(t)
	parent := shared.one(t)
	parent.sh(t, "echo old | tee /srv/restored /srv/exited /dev/shm/read-first")
	parent.eval(t, `import mmap, os
def mapped(name):
    with open(name, "r+b") as file: return mmap.mmap(file.fileno(), 0)
go, ready = os.pipe(), os.pipe()
if not os.fork():
    m = mapped("/srv/exited"); m[:3] = b"old"
    os.write(ready[1], b"."); os.read(go[0], 1)
    m[:3] = b"new"; os._exit(0)
os.read(ready[0], 1)`)
	child := parent.fork(t, 1)[0]
	child.eval(t, `os.write(go[1], b"."); os.wait(); m = mapped("/dev/shm/read-first"); m[:3] = m[:3].upper(); m.close()`)
	child.sh(t, "touch -r /srv/restored /run/time; echo new >/srv/restored; touch -r /run/time /srv/restored")
	require.Equal(t, []string{"modified /srv/exited", "modified /srv/restored"}, child.diff(t, api.DiffOptions{Path: "/srv"}))
	require.Equal(t, []string{"modified /dev/shm/read-first"}, child.diff(t, api.DiffOptions{Path: "/dev/shm"}))
}

func TestDiffSeesChangesToTheImagesDirectories(t *testing.T) {
	testenv.NotInLab(t)
	b := shared.one(t)
	untouched := b.fork(t, 1)[0]
	b.sh(t, "rm -r /etc/skel; mv /etc/sudoers.d /opt/moved; echo >>/etc/apt/apt.conf.d/01autoremove; touch /usr/bin/make; mkdir /srv/empty; mkfifo /srv/fifo")
	want := []string{
		"modified /etc/apt/apt.conf.d/01autoremove", "deleted /etc/skel/.bash_logout", "deleted /etc/skel/.bashrc", "deleted /etc/skel/.profile",
		"deleted /etc/sudoers.d/README", "added /opt/moved/README", "added /srv/empty",
	}
	options := api.DiffOptions{Exclude: []string{"user"}}
	require.Equal(t, want, b.diff(t, options))
	options.Against = b.ID
	require.Len(t, untouched.diff(t, options), len(want))
	require.NoError(t, failure(shared.Merge(within(t), untouched.ID, api.MergeRequest{From: b.ID})))
	require.Empty(t, untouched.diff(t, api.DiffOptions{Against: b.ID, Path: "/srv/../run/lock"}))

	for path, class := range map[string]errdefs.Class{"/nowhere": errdefs.NotFound, "/etc/passwd": errdefs.Invalid, "/proc": errdefs.Invalid} {
		require.ErrorIs(t, failure(shared.Diff(within(t), b.ID, api.DiffOptions{Path: path, Against: untouched.ID})), class, path)
	}
	require.ErrorContains(t, failure(shared.Diff(within(t), b.ID, api.DiffOptions{Against: "none"})), "neither a sandbox nor a snapshot")
	require.ErrorIs(t, failure(shared.Merge(within(t), b.ID, api.MergeRequest{From: b.ID})), errdefs.Invalid)
}

func TestDiffReadsNoFileThatIsUnchanged(t *testing.T) {
	testenv.NotInLab(t)
	parent := shared.one(t)
	parent.sh(t, "head -c 64M /dev/urandom >/srv/large; sync; echo 1 >/proc/sys/vm/drop_caches")
	child := parent.fork(t, 1)[0]
	read := func() (bytes int) {
		_, err := fmt.Sscan(strings.TrimPrefix(child.sh(t, "echo >>/srv/small; head -1 /proc/$PPID/io"), "rchar:"), &bytes)
		require.NoError(t, err)
		return bytes
	}
	before := read()
	require.Equal(t, []string{"added /srv/small"}, child.diff(t, api.DiffOptions{}))
	require.Less(t, read()-before, 1<<20)
}

// BenchmarkDiff times the diff of one small file, beside others that have not changed, and a spawn for scale.
func BenchmarkDiff(b *testing.B) {
	children := map[string]box{}
	for kind, script := range map[string]string{
		"alone": ":", "beside-1GiB": "dd if=/dev/zero of=/srv/large bs=1M count=1024 oflag=direct", "beside-10000-files": "cd /srv; seq 10000 | xargs touch",
	} {
		parent := shared.one(b)
		parent.sh(b, script+"; sync")
		children[kind] = parent.fork(b, 1)[0]
		children[kind].sh(b, "echo >/srv/small")
	}
	took := map[string][]time.Duration{}
	for range 7 {
		for kind, child := range children {
			began := time.Now()
			require.Len(b, child.diff(b, api.DiffOptions{}), 1)
			took[kind] = append(took[kind], time.Since(began))
		}
		began := time.Now()
		shared.one(b).kill(b)
		took["spawn-and-kill"] = append(took["spawn-and-kill"], time.Since(began))
	}
	for kind, times := range took {
		b.ReportMetric(float64(slices.Sorted(slices.Values(times))[len(times)/2].Milliseconds()), kind+"-ms")
	}
}
