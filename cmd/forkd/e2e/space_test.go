package e2e

import (
	"bytes"
	"crypto/sha3"
	"fmt"
	"hash/crc32"
	"math/rand/v2"
	"os/exec"
	"slices"
	"strings"
	"syscall"
	"testing"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/forkd/forkd/bridge/api"
	"github.com/forkd/forkd/bridge/client"
	"github.com/forkd/forkd/core/base/testenv"
)

// writeFile makes a script that writes so many MiB, none of them zeros.
func writeFile(path string, mebibytes int) string {
	return fmt.Sprintf(`python3 -c "
import os
block = os.urandom(1 << 20)
with open('%s', 'wb') as file:
    for _ in range(%d): file.write(block)
    file.flush(); os.fsync(file)"`, path, mebibytes)
}

const useMemory = `python3 -c "b'x' * (300 << 20)"`

func du(t testing.TB, path string) (bytes int64) {
	printed, _ := exec.Command("du", "-sxB1", path).Output() // it fails if a file goes meanwhile
	_, err := fmt.Sscan(string(printed), &bytes)
	require.NoError(t, err)
	return bytes
}

func (b box) storedByABranch(t *testing.T) (tag string, mebibytes int64) {
	branch := b.branchWith(t, api.BranchRequest{})
	t.Logf("the branch stored %.1f MiB", float64(*branch.StoredBytes)/mebibyte)
	return branch.Tag, *branch.StoredBytes / mebibyte
}

func TestDeadDataIsNotStored(t *testing.T) {
	t.Run("a file that was deleted", func(t *testing.T) {
		testenv.SlowInLab(t)
		b, size := shared.one(t), 128
		if testenv.All() && !testenv.InLab() {
			size = 1024
		}
		b.sh(t, "echo alive >/srv/kept; "+writeFile("/srv/dead", size)+"; rm /srv/dead")
		tag, stored := b.storedByABranch(t)
		require.Less(t, stored, int64(64))
		require.Equal(t, "alive", shared.childOf(t, tag).sh(t, "cat /srv/kept"))
	})
	t.Run("the memory of a program that has exited", func(t *testing.T) {
		testenv.SlowInLab(t)
		b := shared.one(t)
		b.sh(t, useMemory)
		tag, stored := b.storedByABranch(t)
		require.Less(t, stored, int64(48))
		require.Equal(t, "0", shared.childOf(t, tag).eval(t, "int(np.zeros(64 << 20, 'u1').max())"), "what it gets again is cleared")
	})
}

func TestFreedMemoryGoesBackToTheHost(t *testing.T) {
	testenv.RequireHypervisor(t, "firecracker")
	testenv.SlowInLab(t)
	pair := shared.spawn(t, 2)
	fresh, used := pair[0], pair[1]
	fresh.sh(t, "true")
	beyondFresh := func() int64 {
		return (used.refresh(t).MemoryPrivateBytes - fresh.refresh(t).MemoryPrivateBytes) / mebibyte
	}
	used.eval(t, "import os; kept = os.urandom(1 << 20); copy = bytes(bytearray(kept)); big = b'x' * (300 << 20)")
	require.Greater(t, beyondFresh(), int64(250))
	used.eval(t, "del big")
	freed := time.Now()
	eventually(t, "it has given that back", func() bool { return beyondFresh() < 48 })
	t.Logf("after %s it has %d MiB more than a fresh child", time.Since(freed), beyondFresh())

	used.sh(t, writeFile("/srv/cold", 96))
	require.Greater(t, beyondFresh(), int64(80))
	eventually(t, "its file cache is cold, and has gone too", func() bool { return beyondFresh() < 48 })
	used.eval(t, "again = b'y' * (32 << 20)")
	require.Equal(t, "True", used.fork(t, 1)[0].eval(t, "kept == copy and again.count(b'y') == 32 << 20"))
}

// keeper has the guest keep noise in memory and in files. A name gives the place by its first letter, and the MiB by its end.
const keeper = `
import hashlib, mmap, os, zlib
held = {}
def content(name): return b''.join([hashlib.shake_128(name.encode()).digest(4099), b'.'] * (int(name[name.index('_') + 1:]) << 8))
def make(name):
    data = content(name)
    if name[0] == 'm':
        held[name] = mmap.mmap(-1, len(data), flags=mmap.MAP_PRIVATE); held[name].write(data)
    else:
        with open('/srv/' + name, 'wb') as file: file.write(data); file.flush(); name[0] == 's' and os.fsync(file)
def free(name): held.pop(name).close() if name[0] == 'm' else os.remove('/srv/' + name)
def read(name):
    if name[0] == 'm': return held[name]
    with open('/srv/' + name, 'rb') as file:
        os.fsync(file); os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
        return file.read()
def hashes(): return ' '.join(f'{name}:{zlib.crc32(read(name))}' for name in sorted([*held, *os.listdir('/srv')]))`

// noiseOf is the checksum of what the keeper makes.
func noiseOf(name string, mebibytes int) uint32 {
	return crc32.ChecksumIEEE(bytes.Repeat(append(sha3.SumSHAKE128([]byte(name), 4099), '.'), mebibytes<<8))
}

func TestLiveDataSurvivesWhatIsFreedAroundIt(t *testing.T) {
	testenv.SlowInLab(t)
	d, random := newDaemon(t, "FORKD_COMPACT_DEPTH=4"), rand.New(rand.NewPCG(20, 1))
	b, live, saved := d.one(t), []string{}, map[string][]string{}
	b.eval(t, keeper)
	requireLive := func(after string) {
		require.Equal(t, "'"+strings.Join(slices.Sorted(slices.Values(live)), " ")+"'", b.eval(t, "hashes()"), "after %s", after)
	}
	var tags []string
	moves := []string{"branch", "fork", "pause", "branch", "rollback", "compact", "branch", "restart"}
	for step := range soakOr(5, 1) * len(moves) {
		for i := range 4 {
			// Memory, a file that is synced, or one that is not.
			size := 1 + random.IntN(10)
			name := fmt.Sprintf("%c%dx%d_%d", "mmsu"[i], step, i, size)
			b.eval(t, fmt.Sprintf("make(%q)", name))
			live = append(live, fmt.Sprint(name, ":", noiseOf(name, size)))
		}
		for range max(2, len(live)-5) {
			at := random.IntN(len(live))
			name, _, _ := strings.Cut(live[at], ":")
			b.eval(t, fmt.Sprintf("free(%q)", name))
			live = slices.Delete(live, at, at+1)
		}
		move := moves[step%len(moves)]
		switch old := b; move {
		case "branch":
			tags = append(tags, b.branch(t))
			saved[tags[len(tags)-1]] = slices.Clone(live)
		case "fork":
			b = old.fork(t, 1)[0]
			old.kill(t)
		case "pause":
			b.do(t, d.Pause)
		case "rollback":
			tag := tags[random.IntN(len(tags))]
			require.NoError(t, failure(d.Rollback(within(t), b.ID, tag)))
			live = slices.Clone(saved[tag])
		case "compact":
			flat := fmt.Sprint("flat-", step)
			require.NoError(t, failure(d.Compact(within(t), b.branch(t), flat)))
			b = d.childOf(t, flat)
			old.kill(t)
		case "restart":
			b.do(t, d.Restart)
			b.eval(t, keeper)
			live = slices.DeleteFunc(live, func(entry string) bool { return entry[0] == 'm' })
		}
		requireLive(fmt.Sprint(move, " in step ", step))
	}
	for _, tag := range tags {
		b.kill(t)
		b, live = d.childOf(t, tag), saved[tag]
		requireLive("a spawn of " + tag)
	}
}

func TestCheckpointsStoreALargeWriteOnce(t *testing.T) {
	testenv.Slow(t)
	testenv.NotInLab(t)
	d, size := newTenantDaemon(t), soakOr(300, 240)
	before := du(t, d.dir+"/layers")
	b := d.newTenant(t, "team", api.Quota{MaxDiskMiB: new(int64(1024))}).checkpointed(t, api.DefaultCheckpoints)
	b.sh(t, writeFile("/srv/once", size))
	for range soakOr(300, 100) {
		b.sh(t, "true")
	}
	stored := (du(t, d.dir+"/layers") - before) / mebibyte
	t.Logf("%d MiB were written, and the layers have grown by %d", size, stored)
	require.Less(t, stored, int64(2*size))
	require.NoError(t, b.undo(t, api.UndoRequest{Steps: 10}))
	require.Equal(t, fmt.Sprint(size*mebibyte), b.sh(t, "wc -c </srv/once"))
}

func TestDfAgreesWithDu(t *testing.T) {
	testenv.NotInLab(t)
	d := newDaemon(t)
	d.noisyBranch(t, "noisy")
	asleep, awake := d.one(t), d.mounting(t, 1, d.newVolume(t))[0]
	asleep.eval(t, "import os; noise = os.urandom(16 << 20)")
	asleep.do(t, d.Pause)
	awake.sh(t, writeFile("/srv/file", 24)+"; "+writeFile("/data/file", 2))

	usage, err := d.DiskUsage(within(t))
	require.NoError(t, err)
	t.Logf("df says %d bytes, and du %d", usage.TotalBytes, du(t, d.dir))
	require.InEpsilon(t, du(t, d.dir), usage.TotalBytes, 0.05)
	own := map[string]int64{}
	for _, item := range usage.Items {
		own[item.Name], own[item.Kind] = item.OwnBytes, own[item.Kind]+item.OwnBytes
	}
	require.Less(t, own["other"], usage.TotalBytes/20, "nearly all has a name")
	require.GreaterOrEqual(t, own["volume"], int64(2*mebibyte))
	for name, remove := range map[string]func(testing.TB){
		asleep.ID: asleep.kill, awake.ID: awake.kill,
		"noisy": func(t testing.TB) { require.NoError(t, d.DeleteSnapshot(within(t), "noisy", client.DeleteOptions{})) },
	} {
		before := du(t, d.dir)
		remove(t)
		require.InEpsilon(t, own[name], before-du(t, d.dir), 0.05, "what %s took alone is what has gone with it", name)
	}
}

func TestIdleSandboxesGiveWay(t *testing.T) {
	testenv.SlowInLab(t)
	d := newDaemon(t, "FORKD_LIMITS_CHILD_RESERVE_BYTES=400MiB", "FORKD_LIMITS_MEMORY_BYTES=1190MiB")
	var boxes []box
	for i := range 4 {
		boxes = append(boxes, d.spawnFrom(t, "python", api.ChildOptions{Preemptible: new(true)})[0])
		boxes[i].eval(t, fmt.Sprint("mine = ", i))
	}
	require.Contains(t, d.ok(t, "ls"), "gave its memory")
	d.signal(t, syscall.SIGTERM)
	require.NoError(t, d.serve())
	for i, b := range boxes {
		require.Equal(t, fmt.Sprint(i), b.eval(t, "mine"))
		require.Len(t, d.vmms(), 2)
	}
}
