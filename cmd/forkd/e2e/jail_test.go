package e2e

import (
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"
	"runtime"
	"slices"
	"strconv"
	"strings"
	"syscall"
	"testing"
	"time"

	"github.com/containerd/cgroups/v3"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"golang.org/x/sys/unix"

	"github.com/forkd/forkd/bridge/api"
	"github.com/forkd/forkd/core/base/fsutil"
	"github.com/forkd/forkd/core/base/host"
	"github.com/forkd/forkd/core/base/testenv"
)

// The first thread cannot end, so asVMM must never be given it.
func init() { runtime.LockOSThread() }

func requireRoot(t testing.TB) {
	if os.Geteuid() != 0 {
		t.Skip("SKIPPING: only root's VMMs are in jails")
	}
}

func procText(t testing.TB, pid int, name string) string {
	text, err := os.ReadFile(fmt.Sprintf("/proc/%d/%s", pid, name))
	require.NoError(t, err)
	return string(text)
}

func namespaceOf(pid int, kind string) string {
	name, _ := os.Readlink(fmt.Sprintf("/proc/%d/ns/%s", pid, kind))
	return name
}

// asVMM runs work on a thread that has a VMM's root, working directory, ids and lack of capabilities.
func asVMM(t testing.TB, pid int, work func()) {
	var ids unix.Stat_t
	require.NoError(t, unix.Stat(fmt.Sprint("/proc/", pid), &ids))
	open := func(name string) int {
		fd, err := unix.Open(fmt.Sprintf("/proc/%d/%s", pid, name), unix.O_CLOEXEC, 0)
		require.NoError(t, err)
		t.Cleanup(func() { unix.Close(fd) })
		return fd
	}
	namespace, root, cwd := open("ns/mnt"), open("root"), open("cwd")
	done := make(chan error)
	go func() {
		runtime.LockOSThread()
		set := func(call uintptr, id uint32) error {
			if _, _, errno := unix.RawSyscall(call, uintptr(id), uintptr(id), uintptr(id)); errno != 0 {
				return errno
			}
			return nil
		}
		err := errors.Join(
			unix.Unshare(unix.CLONE_FS), unix.Setns(namespace, unix.CLONE_NEWNS), unix.Fchdir(root), unix.Chroot("."), unix.Fchdir(cwd),
			unix.Setgroups([]int{int(ids.Uid)}), set(unix.SYS_SETRESGID, ids.Gid), set(unix.SYS_SETRESUID, ids.Uid),
		)
		if err == nil {
			work()
		}
		done <- err
	}()
	require.NoError(t, <-done)
}

// descriptorsOf returns copies of a process's open files that are the given one.
func descriptorsOf(t testing.TB, pid int, file os.FileInfo) (fds []int) {
	pidfd, err := unix.PidfdOpen(pid, 0)
	require.NoError(t, err)
	defer unix.Close(pidfd)
	for _, entry := range entries(t, fmt.Sprintf("/proc/%d/fd", pid)) {
		name := entry.Name()
		if info, err := os.Stat(fmt.Sprintf("/proc/%d/fd/%s", pid, name)); err == nil && os.SameFile(info, file) {
			number, _ := strconv.Atoi(name)
			fd, err := unix.PidfdGetfd(pidfd, number, 0)
			require.NoError(t, err)
			t.Cleanup(func() { unix.Close(fd) })
			fds = append(fds, fd)
		}
	}
	return fds
}

func stat(t testing.TB, path string) os.FileInfo {
	info, err := os.Stat(path)
	require.NoError(t, err)
	return info
}

// requireJailed tries what a guest that has taken over its VMM would.
func requireJailed(t *testing.T, b, sibling box) {
	pid, other := *b.refresh(t).Pid, *sibling.refresh(t).Pid
	require.NotZero(t, host.ProcessUser(pid))
	require.NotEqual(t, host.ProcessUser(other), host.ProcessUser(pid))
	for _, line := range []string{`CapPrm:\s+0+`, `CapEff:\s+0+`, `CapBnd:\s+0+`, `CapAmb:\s+0+`, `NoNewPrivs:\s+1`, `Seccomp:\s+2`} {
		require.Regexp(t, `(?m)^`+line+`$`, procText(t, pid, "status"))
	}
	require.Regexp(t, `Max processes\s+512\s+512`, procText(t, pid, "limits"))
	for _, kind := range []string{"mnt", "net", "ipc"} {
		require.NotContains(t, []string{namespaceOf(other, kind), namespaceOf(os.Getpid(), kind)}, namespaceOf(pid, kind))
	}

	memoryOf := func(pid int) string {
		if testenv.Hypervisor() == "qemu" {
			return fmt.Sprintf("/proc/%d/fd/0", pid)
		}
		return fmt.Sprintf("/proc/%d/cwd/memory", pid)
	}
	memoryPath, diskPath := memoryOf(pid), fmt.Sprintf("/proc/%d/cwd/disk", other)
	memory, foreignDisk := stat(t, memoryPath), stat(t, diskPath)
	require.True(t, os.SameFile(memory, stat(t, memoryOf(other))), "the two share their memory")
	require.Empty(t, descriptorsOf(t, pid, foreignDisk))
	held := descriptorsOf(t, pid, memory)
	require.NotEmpty(t, held)
	realDisk := b.daemon.dir + "/disks/" + filepath.Base(instanceOf(other)) + "/disk"
	if !fsutil.Exists(realDisk) {
		realDisk = b.daemon.dir + "/run/storage.layers/mount/disk-" + filepath.Base(instanceOf(other))
	}
	require.True(t, os.SameFile(foreignDisk, stat(t, realDisk)))
	if testenv.Hypervisor() == "firecracker" {
		require.Regexp(t, `Max open files\s+2048\s`, procText(t, pid, "limits"))
	}

	var writable []string
	asVMM(t, pid, func() {
		for _, fd := range held {
			_, err := unix.Pwrite(fd, nil, 0)
			assert.ErrorIs(t, err, unix.EBADF)
			_, err = unix.Mmap(fd, 0, 4096, unix.PROT_WRITE, unix.MAP_SHARED)
			assert.ErrorIs(t, err, unix.EACCES)
			assert.Error(t, unix.Fchmod(fd, 0o666))
		}
		for _, path := range []string{memoryPath, diskPath, realDisk, "../.." + realDisk, b.daemon.dir, "/proc/self", "/etc/passwd"} {
			_, err := os.Stat(path)
			assert.ErrorIs(t, err, fs.ErrNotExist, path)
		}
		assert.ErrorIs(t, unix.Kill(other, 0), unix.EPERM)
		assert.Error(t, os.Remove("control.sock"))
		// The working directory cannot be listed.
		paths := []string{"/vm", "/vm/disk", "/vm/image", "/vm/memory", "/vm/state"}
		_ = filepath.WalkDir("/", func(path string, _ fs.DirEntry, _ error) error {
			if paths = append(paths, path); slices.Contains([]string{"/lib", "/usr/lib", "/usr/local/lib", "/usr/share"}, path) {
				return fs.SkipDir
			}
			return nil
		})
		for _, path := range paths {
			if info, err := os.Lstat(path); err == nil && info.Mode()&fs.ModeDevice == 0 {
				assert.False(t, os.SameFile(info, foreignDisk), path)
				if unix.Access(path, unix.W_OK) == nil {
					writable = append(writable, path)
				}
			}
		}
	})
	require.Equal(t, []string{"/vm/disk"}, slices.Compact(writable))
}

func TestJail(t *testing.T) {
	requireRoot(t)
	testenv.SlowInLab(t)
	pair := shared.spawn(t, 2)
	requireJailed(t, pair[0], pair[1])
	// After a capture it has nothing of the new layer, and its children are held as it is.
	children := pair[0].fork(t, 2)
	requireJailed(t, pair[0], pair[1])
	requireJailed(t, children[0], children[1])
}

func TestJailOnPlainFilesAndAfterARestart(t *testing.T) {
	requireRoot(t)
	testenv.Slow(t)
	d := newDaemon(t, "FORKD_STORAGE=files", "FORKD_PATCH_BYTES=0")
	source := d.one(t)
	source.eval(t, "kept = 1")
	d.signal(t, syscall.SIGKILL)
	require.NoError(t, d.serve())
	requireJailed(t, source, d.one(t))
	children := source.fork(t, 2)
	requireJailed(t, children[0], children[1])
	require.Equal(t, "1", children[0].eval(t, "kept"))
}

func filterCount(t testing.TB, pid int) (count int) {
	_, rest, _ := strings.Cut(procText(t, pid, "status"), "Seccomp_filters:")
	_, err := fmt.Sscan(rest, &count)
	require.NoError(t, err)
	return count
}

// hasOwnFilter asks the kernel for the filter on top of the jail's.
func hasOwnFilter(t testing.TB, pid int) bool {
	own := filterCount(t, os.Getpid()) + 1
	if count := filterCount(t, pid); count <= own || testenv.Hypervisor() == "qemu" {
		return count > own
	}
	// Some builds of Firecracker install one that only checks the architecture.
	const longestEmptyFilter = 10
	runtime.LockOSThread()
	defer runtime.UnlockOSThread()
	require.NoError(t, unix.PtraceSeize(pid))
	defer func() { require.NoError(t, unix.PtraceDetach(pid)) }()
	require.NoError(t, unix.PtraceInterrupt(pid))
	_, err := unix.Wait4(pid, nil, unix.WALL, nil)
	require.NoError(t, err)
	length, _, errno := unix.Syscall6(unix.SYS_PTRACE, unix.PTRACE_SECCOMP_GET_FILTER, uintptr(pid), uintptr(own), 0, 0, 0)
	require.Zero(t, errno)
	t.Log("instructions in the VMM's filter:", length)
	return length > longestEmptyFilter
}

func TestDoctorAndTheKernelAgreeOnSeccomp(t *testing.T) {
	requireRoot(t)
	testenv.SlowInLab(t)
	pid := *shared.one(t).Pid
	require.NotContains(t, procText(t, pid, "cmdline"), "seccomp", "neither --no-seccomp nor --seccomp-filter")
	report := shared.ok(t, "doctor")
	require.Regexp(t, `(?m)^ok +jail `, report)
	if hasOwnFilter(t, pid) {
		require.Regexp(t, `(?m)^ok +seccomp `, report)
	} else {
		require.Equal(t, "firecracker", testenv.Hypervisor())
		require.Regexp(t, `(?m)^warn +seccomp .* has no seccomp filter of its own`, report)
		require.Contains(t, shared.log(), "has no seccomp filter of its own")
		t.Log("this Firecracker has no filter of its own")
	}
}

func TestJailCanBeTurnedOffOrInsistedOn(t *testing.T) {
	requireRoot(t)
	testenv.SlowInLab(t)
	d := newDaemon(t, "FORKD_JAIL=false")
	b := d.one(t)
	require.Zero(t, host.ProcessUser(*b.Pid))
	require.Contains(t, d.log(), "in no jail: the key jail is false")

	// What was captured outside a jail runs in one.
	d.signal(t, syscall.SIGTERM)
	d.env = []string{"FORKD_JAIL=true", "FORKD_JAIL_FIRST_ID=1900100000", "FORKD_LIMITS_VMM_THREADS=200"}
	require.NoError(t, d.serve())
	child := b.fork(t, 1)[0]
	require.InDelta(t, 1900100000+1<<14, host.ProcessUser(*child.Pid), 1<<14)
	require.Regexp(t, `Max processes\s+200\s`, procText(t, *child.Pid, "limits"))

	// A script cannot run in a jail, which has no shell.
	program, err := host.FindProgram(os.Getenv("FORKD_"+strings.ToUpper(testenv.Hypervisor())), map[string]string{"qemu": "qemu-system-x86_64", "firecracker": "firecracker"}[testenv.Hypervisor()])
	require.NoError(t, err)
	script := filepath.Join(t.TempDir(), "vmm")
	require.NoError(t, os.WriteFile(script, fmt.Appendf(nil, "#!/bin/sh\nexec '%s' \"$@\"\n", program), 0o755))
	refused := newDir(t, "FORKD_JAIL=true", "FORKD_"+strings.ToUpper(testenv.Hypervisor())+"="+script).forkd("serve")
	require.Equal(t, 1, refused.status)
	require.Contains(t, refused.stderr, "jail is true, and here VMMs run as the daemon's user, in no jail: "+script)
}

// holdings are the mounts and cgroups of a daemon, and the mount namespaces that its plugins hold.
func (d *daemon) holdings(t testing.TB, instances []string) (found []string) {
	for line := range strings.Lines(procText(t, os.Getpid(), "mountinfo")) {
		if strings.Contains(line, filepath.Base(d.dir)) {
			found = append(found, line)
		}
	}
	_ = filepath.WalkDir("/sys/fs/cgroup", func(path string, _ fs.DirEntry, _ error) error {
		if slices.Contains(instances, strings.TrimPrefix(filepath.Base(path), "forkd-")) {
			found = append(found, path)
		}
		return nil
	})
	for _, pid := range d.plugins() {
		threads, _ := filepath.Glob(fmt.Sprintf("/proc/%d/task/*/ns/mnt", pid))
		files, _ := filepath.Glob(fmt.Sprintf("/proc/%d/fd/*", pid))
		for _, link := range append(threads, files...) {
			if name, _ := os.Readlink(link); strings.HasPrefix(name, "mnt:") {
				found = append(found, name)
			}
		}
	}
	return slices.Compact(slices.Sorted(slices.Values(found)))
}

func TestManySpawnsAndKillsLeaveTheHostAsItWas(t *testing.T) {
	requireRoot(t)
	testenv.Slow(t)
	testenv.NotInLab(t)
	const batch = 10
	// Its uids are not those of the daemons that other passes run meanwhile.
	total, d := soakOr(200, 2*batch), newDir(t, "FORKD_JAIL_FIRST_ID=1900000000")
	if testenv.InLab() {
		total, d.cgroup = batch, delegate(t)
	} else if cgroups.Mode() == cgroups.Unified {
		t.Skip("the daemon has no cgroup of its own here")
	}
	require.NoError(t, d.serve())
	before := d.holdings(t, nil)
	var instances, jails []string
	var groupsOfOne int
	for range total / batch {
		for _, b := range d.spawnFrom(t, "python", api.ChildOptions{N: new(batch), MemoryLimitMiB: new(int64(256)), CPULimit: new(1.0)}) {
			instances, jails = append(instances, filepath.Base(instanceOf(*b.Pid))), append(jails, fmt.Sprint(host.ProcessUser(*b.Pid)))
			if len(instances) == 1 {
				groupsOfOne = len(d.holdings(t, instances)) - len(d.holdings(t, nil))
				require.Positive(t, groupsOfOne, "its cgroups are seen")
			}
			b.kill(t)
		}
	}
	require.Len(t, instances, total)
	require.Equal(t, before, d.holdings(t, nil))
	require.LessOrEqual(t, len(d.holdings(t, instances))-len(before), batch*groupsOfOne, "the cgroups that wait for the next batch")
	require.Empty(t, d.leftovers())
	require.Empty(t, processes(func(pid int) bool { return slices.Contains(jails, fmt.Sprint(host.ProcessUser(pid))) }))
	d.ok(t, "stop")
	require.Equal(t, d.holdings(t, nil), d.holdings(t, instances))
}

// BenchmarkJail takes turns between two daemons.
func BenchmarkJail(b *testing.B) {
	requireRoot(b)
	const turns = 40
	var spawns, pauses [2][]float64
	daemons := [2]*daemon{newDaemon(b, "FORKD_JAIL=false"), newDaemon(b, "FORKD_JAIL=true")}
	for range turns {
		for i, d := range daemons {
			began := time.Now()
			child := d.one(b)
			spawns[i] = append(spawns[i], time.Since(began).Seconds()*1000)
			pauses[i] = append(pauses[i], float64(child.branchWith(b, api.BranchRequest{}).PauseMicros)/1000)
			child.kill(b)
		}
	}
	for name, times := range map[string][2][]float64{"spawn": spawns, "pause": pauses} {
		b.ReportMetric(median(times[0]), name+"-free-ms")
		b.ReportMetric(median(times[1]), name+"-jailed-ms")
		b.ReportMetric(median(times[1])/median(times[0]), name+"-ratio")
	}
	b.ReportMetric(0, "ns/op")
}
