package e2e

import (
	"bytes"
	"cmp"
	"context"
	"errors"
	"flag"
	"fmt"
	"io/fs"
	"os"
	"os/exec"
	"path/filepath"
	"slices"
	"strings"
	"syscall"
	"testing"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/forkd/forkd/bridge/client"
	"github.com/forkd/forkd/core/base/testenv"
	"github.com/forkd/forkd/core/config/datadir"
)

// patience bounds every wait. Nothing asserts a time: it only keeps a hang from lasting.
const patience = 5 * time.Minute

var (
	// scratch holds every data directory, on one file system so that they can share the parent.
	scratch string
	// prepared is a data directory with the snapshot "python", in which no daemon runs.
	prepared string
	// shared is nil where VMs cannot run. A test that uses it before it spawns starts with testenv.RequireVMs.
	shared *daemon
)

func TestMain(m *testing.M) {
	if len(os.Args) == 3 && os.Args[1] == faultyPlugin {
		serveFaulty(os.Args[2])
		return
	}
	// Each test then skips or fails by itself, in testenv.RequireVMs.
	if flag.Parse(); testenv.Check() != nil || flag.Lookup("test.list").Value.String() != "" {
		os.Exit(m.Run())
	}
	status, err := runTests(m)
	if err != nil {
		fmt.Println(err)
		status = 1
	}
	os.Exit(status)
}

func runTests(m *testing.M) (status int, err error) {
	if scratch, err = os.MkdirTemp("", "forkd-e2e-"); err != nil {
		return 0, err
	}
	defer os.RemoveAll(scratch)
	first := &daemon{dir: filepath.Join(scratch, "prepared")}
	if err := testenv.LinkAssets(first.dir); err != nil {
		return 0, err
	}
	if setup := first.forkd("setup"); setup.status != 0 {
		return 0, fmt.Errorf("forkd setup: %s", setup.stderr)
	}
	prepared, shared = first.dir, &daemon{dir: filepath.Join(scratch, "shared")}
	if err := errors.Join(cloneDir(prepared, shared.dir), shared.serve()); err != nil {
		return 0, err
	}
	return m.Run(), shared.finish()
}

// cloneDir links what never changes, and copies the rest.
func cloneDir(from, to string) error {
	return filepath.WalkDir(from, func(path string, entry fs.DirEntry, err error) error {
		target := to + strings.TrimPrefix(path, from)
		switch {
		case err != nil:
			return err
		case entry.IsDir():
			return os.MkdirAll(target, 0o700)
		case entry.Name() == "store.db":
			return nil
		}
		return os.Link(path, target)
	})
}

// daemon is a data directory, and the daemon on it if one runs.
type daemon struct {
	*client.Client
	dir     string
	env     []string
	process *exec.Cmd
	exited  chan struct{}
	// program, if set, is another forkd than the one under test.
	program string
	// cgroup, if set, is the directory of the v2 group that the daemon starts in.
	cgroup string
	// tenantToken, if set, takes the place of the administrator's.
	tenantToken string
}

// newDir returns a data directory of the test's own with the parent in it, and no daemon yet.
func newDir(t testing.TB, env ...string) *daemon {
	testenv.RequireVMs(t)
	dir, err := os.MkdirTemp(scratch, "data-")
	require.NoError(t, err)
	require.NoError(t, cloneDir(prepared, dir))
	d := &daemon{dir: dir, env: env}
	t.Cleanup(func() {
		require.NoError(t, d.finish())
		require.NoError(t, os.RemoveAll(d.dir))
	})
	return d
}

func newDaemon(t testing.TB, env ...string) *daemon {
	d := newDir(t, env...)
	require.NoError(t, d.serve())
	return d
}

func (d *daemon) command(args ...string) *exec.Cmd {
	cmd := exec.Command(cmp.Or(d.program, testenv.Program("forkd")), args...)
	cmd.Env = slices.DeleteFunc(os.Environ(), func(entry string) bool {
		name, _, _ := strings.Cut(entry, "=")
		return slices.Contains([]string{"FORKD_URL", "FORKD_TOKEN", "FORKD_TAG", "FORKD_CONFIG"}, name)
	})
	cmd.Env = slices.Concat(cmd.Env, []string{
		"FORKD_DATA_DIR=" + d.dir, "FORKD_LISTEN=127.0.0.1:0", "FORKD_HYPERVISOR=" + testenv.Hypervisor(),
		// Tests count VMs, and those of the pool ask for one.
		"FORKD_POOL_SIZE=0", "FORKD_SPARE_VMMS=0",
		// A program built with the race detector would otherwise sleep as it exits.
		"GORACE=atexit_sleep_ms=0",
	}, d.env)
	cmd.Dir = "/"
	return cmd
}

type outcome struct {
	stdout, stderr string
	status         int
}

func (d *daemon) forkd(args ...string) outcome { return d.forkdWithInput("", args...) }

func (d *daemon) forkdWithInput(stdin string, args ...string) outcome {
	var stdout, stderr bytes.Buffer
	cmd := d.command(args...)
	cmd.Stdin, cmd.Stdout, cmd.Stderr = strings.NewReader(stdin), &stdout, &stderr
	if err := cmd.Start(); err != nil {
		return outcome{stderr: err.Error(), status: -1}
	}
	defer time.AfterFunc(patience, func() { _ = cmd.Process.Kill() }).Stop()
	_ = cmd.Wait()
	return outcome{stdout.String(), stderr.String(), cmd.ProcessState.ExitCode()}
}

// ok runs forkd, which must succeed, and returns its output.
func (d *daemon) ok(t testing.TB, args ...string) string {
	t.Helper()
	result := d.forkd(args...)
	require.Zero(t, result.status, result.stderr)
	return strings.TrimSpace(result.stdout)
}

func (d *daemon) logPath() string { return filepath.Join(scratch, filepath.Base(d.dir)+".log") }

func (d *daemon) log() string {
	text, _ := os.ReadFile(d.logPath())
	return string(text)
}

func (d *daemon) serve() error {
	log, err := os.OpenFile(d.logPath(), os.O_WRONLY|os.O_CREATE|os.O_APPEND, 0o600)
	if err != nil {
		return err
	}
	defer log.Close()
	process, exited := d.command("serve"), make(chan struct{})
	process.Stderr = log
	if d.cgroup != "" {
		group, err := os.Open(d.cgroup)
		if err != nil {
			return err
		}
		defer group.Close()
		process.SysProcAttr = &syscall.SysProcAttr{UseCgroupFD: true, CgroupFD: int(group.Fd())}
	}
	if err := process.Start(); err != nil {
		return err
	}
	d.process, d.exited = process, exited
	go func() { _ = process.Wait(); close(exited) }()
	for began := time.Now(); time.Since(began) < patience; {
		if address, err := datadir.ReadAddress(d.dir); err == nil && address.Pid == process.Process.Pid {
			d.Client, err = client.New(address.URL, d.token())
			return err
		}
		select {
		case <-exited:
			return fmt.Errorf("the daemon exited: %s", d.log())
		case <-time.After(10 * time.Millisecond):
		}
	}
	return errors.New("the daemon did not start")
}

func (d *daemon) token() string {
	token, _ := datadir.ReadToken(d.dir)
	return cmp.Or(d.tenantToken, token)
}

func (d *daemon) signal(t testing.TB, signal syscall.Signal) {
	require.NoError(t, d.process.Process.Signal(signal))
	<-d.exited
}

// finish kills the sandboxes and the daemon, and checks that nothing is left and no race was seen.
func (d *daemon) finish() error {
	if stop := d.forkd("stop", "--kill"); stop.status != 0 {
		return fmt.Errorf("forkd stop: %s", stop.stderr)
	}
	if left := d.leftovers(); len(left) > 0 {
		return fmt.Errorf("left behind: %v", left)
	}
	if strings.Contains(d.log(), "DATA RACE") || strings.Contains(d.log(), "a call names no caller") {
		return errors.New(d.log())
	}
	return nil
}

// leftovers lists the VMMs, and the files of instances, that the data directory has.
func (d *daemon) leftovers() []string {
	var found []string
	for _, pattern := range []string{"instances/vm-*", "disks/vm-*", "run/*/vm-*"} {
		paths, _ := filepath.Glob(filepath.Join(d.dir, pattern))
		found = append(found, paths...)
	}
	for _, pid := range d.vmms() {
		found = append(found, fmt.Sprint("process ", pid))
	}
	return found
}

// vmms finds the processes that work in the directory's instances, whatever forkd says of them.
func (d *daemon) vmms() []int {
	return processes(func(pid int) bool { return strings.HasPrefix(instanceOf(pid), d.dir+"/instances/") })
}

// instanceOf returns the directory of a VMM's log, which was opened outside any jail.
func instanceOf(pid int) string {
	log, _ := os.Readlink(fmt.Sprintf("/proc/%d/fd/1", pid))
	return filepath.Dir(log)
}

// plugins finds the daemon's own children that are plugins.
func (d *daemon) plugins() []int {
	return processes(func(pid int) bool {
		status, _ := os.ReadFile(fmt.Sprintf("/proc/%d/status", pid))
		return bytes.Contains(status, fmt.Appendf(nil, "\nPPid:\t%d\n", d.process.Process.Pid)) && isAlive(pid)
	})
}

func processes(match func(pid int) bool) (pids []int) {
	entries, _ := os.ReadDir("/proc")
	for _, entry := range entries {
		var pid int
		if _, err := fmt.Sscan(entry.Name(), &pid); err == nil && match(pid) {
			pids = append(pids, pid)
		}
	}
	return pids
}

func isAlive(pid int) bool {
	arguments, _ := os.ReadFile(fmt.Sprintf("/proc/%d/cmdline", pid))
	return len(arguments) > 0
}

func eventually(t testing.TB, what string, condition func() bool) {
	t.Helper()
	for began := time.Now(); !condition(); time.Sleep(20 * time.Millisecond) {
		require.Less(t, time.Since(began), patience, "gave up waiting until %s", what)
	}
}

// within is the test's context, which also outlives the test for its clean-up.
func within(t testing.TB) context.Context {
	ctx, cancel := context.WithTimeout(context.Background(), patience)
	t.Cleanup(cancel)
	return ctx
}
