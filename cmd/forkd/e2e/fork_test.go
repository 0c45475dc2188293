package e2e

import (
	"fmt"
	"os"
	"os/exec"
	"strconv"
	"strings"
	"testing"
	"unsafe"

	"github.com/stretchr/testify/require"
	"golang.org/x/sys/unix"

	"github.com/forkd/forkd/bridge/api"
	"github.com/forkd/forkd/core/base/testenv"
)

// A lineage is kept in three places: a variable, a file on the disk, and the memory of a process that runs on.
const lineage = `import os, subprocess
history = ""
keeper = subprocess.Popen(["sh", "-c", 'while read word; do all=$all$word; echo "$all"; done'], stdin=-1, stdout=-1, text=True, bufsize=1)
def live(word=""):
    global history
    history += word
    with open("/srv/history", "a+") as file:
        file.write(word); file.flush(); os.fsync(file.fileno())
        os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
        file.seek(0)
        on_disk = file.read()
    print(word, file=keeper.stdin)
    return " ".join([history, on_disk, keeper.stdout.readline().strip()])`

// live adds a word to the sandbox's lineage, and checks that all three places then hold the whole of it.
func (b box) live(t testing.TB, word, whole string) {
	t.Helper()
	require.Equal(t, fmt.Sprintf("'%[1]s %[1]s %[1]s'", whole), b.eval(t, fmt.Sprintf("live(%q)", word)))
}

func (d *daemon) founder(t testing.TB) box {
	founder := d.one(t)
	founder.eval(t, lineage)
	return founder
}

// requireWholeLife takes a sandbox through every way of saving it.
func requireWholeLife(t *testing.T, d *daemon) {
	source := d.founder(t)
	source.live(t, "a", "a")
	children := source.fork(t, 2)
	children[0].live(t, "b", "ab")
	children[1].live(t, "c", "ac")
	source.live(t, "d", "ad")

	tag := children[0].branch(t)
	children[0].live(t, "e", "abe")
	children[0].do(t, d.Pause)
	children[0].live(t, "f", "abef")
	_, err := d.Rollback(within(t), source.ID, tag)
	require.NoError(t, err)
	source.live(t, "g", "abg")
	source.fork(t, 1)[0].live(t, "h", "abgh")
	children[1].live(t, "", "ac")
}

func TestWholeLifeOnEveryPairOfBackends(t *testing.T) {
	memories := []string{"mmap"}
	if testenv.Hypervisor() == "firecracker" {
		memories = append(memories, "uffd")
	}
	for _, memory := range memories {
		for _, storage := range []string{"layers", "files"} {
			t.Run(memory+" and "+storage, func(t *testing.T) {
				if storage == "files" {
					testenv.SlowInLab(t)
				}
				d := newDaemonOn(t, "FORKD_MEMORY="+memory, "FORKD_STORAGE="+storage)
				requireWholeLife(t, d)
				require.Contains(t, d.log(), fmt.Sprintf("memory=%s storage=%s", memory, storage))
			})
		}
	}
	if testenv.Hypervisor() == "qemu" {
		for _, storage := range []string{"layers", "files"} {
			t.Run(storage+" without patches", func(t *testing.T) {
				testenv.Slow(t)
				requireWholeLife(t, newDaemonOn(t, "FORKD_STORAGE="+storage, "FORKD_PATCH_BYTES=0"))
			})
		}
		require.Contains(t, newDir(t, "FORKD_MEMORY=uffd").forkd("serve").stderr, "cannot work")
	}
}

// newDaemonOn skips the test if a backend that it names needs what this user lacks. Root lacks nothing.
func newDaemonOn(t testing.TB, env ...string) *daemon {
	d := newDir(t, env...)
	err := d.serve()
	if err != nil && os.Geteuid() != 0 && strings.Contains(err.Error(), "cannot work here") {
		t.Skip("SKIPPING: ", err)
	}
	require.NoError(t, err)
	return d
}

func TestGenerations(t *testing.T) {
	testenv.SlowInLab(t)
	d := newDaemon(t)
	generations, whole := []box{d.founder(t)}, ""
	for i := range rounds(20) {
		whole += strconv.Itoa(i) + ","
		generations[i].live(t, strconv.Itoa(i)+",", whole)
		generations = append(generations, generations[i].fork(t, 1)[0])
		require.Equal(t, generations[i].ID, text(generations[i+1].ForkedFrom))
	}
	// Each parent has gone its own way, and its end harms no descendant.
	words := strings.SplitAfter(whole, ",")
	for i, generation := range generations {
		generation.live(t, "end", strings.Join(words[:min(i+1, len(words))], "")+"end")
		generation.kill(t)
	}
	require.Len(t, entries(t, d.dir+"/layers"), 1)
	require.Len(t, entries(t, d.dir+"/snapshots"), 1)
}

func TestForksAreTheirOwnMachinesAndInheritSettings(t *testing.T) {
	source := shared.spawnFrom(t, "python", api.ChildOptions{
		Env: map[string]string{"A": "source", "B": "source"}, Labels: map[string]string{"from": "source"}, IdlePauseSecs: new(3600.0),
	})[0]
	plain := source.fork(t, 1)[0]
	others, err := shared.Fork(within(t), source.ID, api.ChildOptions{Env: map[string]string{"B": "fork"}, Labels: map[string]string{}})
	changed := shared.own(t, others, err)[0]
	require.Equal(t, []any{source.Labels, 3600.0}, []any{plain.Labels, *plain.IdlePauseSecs})
	require.Empty(t, changed.Labels)
	require.Equal(t, "source fork "+changed.ID, changed.sh(t, "echo $A $B $(hostname)"))

	seen := map[string]bool{}
	for _, b := range []box{source, plain, changed} {
		for value := range strings.SplitSeq(b.eval(t, `import os, random; os.urandom(8).hex(), random.random(), np.random.rand(), open("/etc/machine-id").read()`), ", ") {
			seen[value] = true
		}
		requireRightClock(t, b)
	}
	require.Len(t, seen, 3*4)
}

func TestCodeInFlightRunsOnInEveryChild(t *testing.T) {
	testenv.SlowInLab(t)
	source, ctx := shared.one(t), within(t)
	answered := make(chan api.EvalResult, 1)
	go func() {
		result, _ := shared.Eval(ctx, source.ID, api.EvalRequest{TimeoutSecs: new(0.0), Code: `import os, random, time
open("/run/waiting", "w").close()
while not os.path.exists("/run/go"): time.sleep(0.05)
print("x" * 2**20)
drawn = random.random()
drawn`})
		answered <- result
	}()
	source.sh(t, "until [ -e /run/waiting ]; do sleep 0.1; done")
	seen := map[string]bool{}
	for _, b := range append(source.fork(t, 2), source) {
		b.sh(t, ": >/run/go")
		seen[b.eval(t, "drawn")] = true
	}
	require.Len(t, seen, 3, "a busy interpreter was not reseeded")
	require.True(t, seen[text((<-answered).Result)])
}

func TestMemoryAndDiskAreFromOneInstant(t *testing.T) {
	testenv.Slow(t)
	source := shared.one(t)
	// The count is in memory and the records are on the disk, so a mismatch shows as a gap or a repeat.
	source.eval(t, `import os, threading
begun, stop = threading.Event(), threading.Event()
def append():
    fd, n = os.open("/srv/records", os.O_WRONLY | os.O_CREAT | os.O_APPEND | os.O_DSYNC), 0
    while not stop.is_set():
        os.write(fd, b"%0499d\n" % n); n += 1
        if n == 10: begun.set()
writer = threading.Thread(target=append); writer.start(); begun.wait()
def check():
    stop.set(); writer.join()
    os.system("sync; echo 3 >/proc/sys/vm/drop_caches")
    records = [int(line) for line in open("/srv/records")]
    assert len(records) >= 10
    return [(at, found) for at, found in enumerate(records) if at != found][:3]`)
	for range rounds(5) {
		child := source.fork(t, 1)[0]
		require.Equal(t, "[]", child.eval(t, "check()"))
		child.kill(t)
	}
	require.Equal(t, "[]", source.eval(t, "check()"))
}

func TestStreamsLoseAndRepeatNothingAcrossBranches(t *testing.T) {
	testenv.SlowInLab(t)
	source := shared.one(t).fork(t, 1)[0]
	ended := source.start(t, `exec perl -e '$| = 1; until (-e "/run/stop") { print map { $n++ . "\n" } 1..500; select undef, undef, undef, 0.01 } print STDERR $n'`)
	for range rounds(8) {
		source.branch(t)
	}
	source.do(t, shared.Pause)
	source.sh(t, ": >/run/stop")
	result := <-ended
	require.NoError(t, result.err)
	lines := strings.Fields(result.Stdout)
	require.Equal(t, result.Stderr, strconv.Itoa(len(lines)))
	for i, line := range lines {
		if line != strconv.Itoa(i) {
			t.Fatalf("line %d is %s", i, line)
		}
	}
}

// ballast is memory whose every page differs, and a way to change some of it.
const ballast = `import zlib
ballast = np.random.default_rng(1).integers(0, 2**63, %d * 2**17)
def stir(n): ballast[n * 512 :: 64 * 512] += n + 1
def digest(): return zlib.crc32(ballast)`

func TestGuestAboveThreeGiB(t *testing.T) {
	testenv.Slow(t)
	d := newDaemon(t)
	_, err := d.CreateSnapshot(within(t), api.SnapshotRequest{Tag: "big", MemoryMiB: new(int64(3584)), Warm: lineage})
	require.NoError(t, err)
	b := d.childOf(t, "big")
	b.eval(t, fmt.Sprintf(ballast, 48))
	require.Equal(t, "True", b.eval(t, `
with open("/proc/self/pagemap", "rb") as pagemap:
    pagemap.seek(ballast.ctypes.data // 4096 * 8)
    frames = np.frombuffer(pagemap.read(ballast.nbytes // 512), "u8") % 2**55
bool(frames.max() * 4096 >= 2**32)`), "no page of the test's is beyond the hole below 4 GiB")
	for i := range 3 {
		b.live(t, "x", strings.Repeat("x", i+1))
		wanted := b.eval(t, fmt.Sprintf("stir(%d); digest()", i))
		b = b.fork(t, 1)[0]
		require.Equal(t, wanted, b.eval(t, "digest()"))
	}
}

func TestBranchOfAGuestThatIsSwappedOut(t *testing.T) {
	if !testenv.InLab() {
		t.Skip("it turns swap on, which only the lab allows")
	}
	testenv.Slow(t)
	swap := testenv.Program("swap") // a share is plain ext4
	output, err := exec.Command("sh", "-c", `fallocate -l 256M "$0" && chmod 600 "$0" && mkswap "$0" && swapon "$0"`, swap).CombinedOutput()
	require.NoError(t, err, "%s", output)
	t.Cleanup(func() { require.NoError(t, exec.Command("swapoff", swap).Run()) })

	source := shared.one(t)
	source.eval(t, fmt.Sprintf(ballast, 32))
	wanted := source.eval(t, "digest()")
	pageOut(t, *source.Pid)
	status, err := os.ReadFile(fmt.Sprintf("/proc/%d/status", *source.Pid))
	require.NoError(t, err)
	require.Regexp(t, `VmSwap:\s+\d{5,} kB`, string(status))
	require.Equal(t, wanted, source.fork(t, 1)[0].eval(t, "digest()"))
}

// pageOut asks the kernel to swap out a VMM's guest memory.
func pageOut(t *testing.T, pid int) {
	pidfd, err := unix.PidfdOpen(pid, 0)
	require.NoError(t, err)
	defer unix.Close(pidfd)
	maps, err := os.ReadFile(fmt.Sprintf("/proc/%d/maps", pid))
	require.NoError(t, err)
	for line := range strings.Lines(string(maps)) {
		var start, end uintptr
		if _, err := fmt.Sscanf(line, "%x-%x rw-p", &start, &end); err == nil && end-start == 512<<20 {
			whole := unix.RemoteIovec{Base: start, Len: int(end - start)}
			_, _, errno := unix.Syscall6(unix.SYS_PROCESS_MADVISE, uintptr(pidfd), uintptr(unsafe.Pointer(&whole)), 1, unix.MADV_PAGEOUT, 0, 0)
			require.Zero(t, errno)
		}
	}
}
