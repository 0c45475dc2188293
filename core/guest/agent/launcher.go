package agent

import (
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"slices"
	"strconv"
	"strings"
	"sync"
	"sync/atomic"
	"syscall"

	"golang.org/x/sys/unix"
)

const (
	oomScoreFile  = "/proc/self/oom_score_adj"
	agentOOMScore = -1000
)

// launcher starts programs, each in a cgroup of its own under the workload group.
type launcher struct {
	// tasksEach leaves part of the workload's processes to the next command.
	tasksEach int
	// indirect is set while there are volumes. See startIndirectly.
	indirect atomic.Bool
	// commands has the job of each group whose command still runs.
	commands sync.Map

	mu sync.Mutex
	// lingering are groups whose command has ended and left processes behind.
	lingering []cgroup
}

func newLauncher() (*launcher, error) {
	// Groups of an earlier worker: their processes run on, as background jobs do.
	l := &launcher{tasksEach: workloadTasks() / 2, lingering: cgroup(workloadDir).children()}
	_, err := os.Stat(workloadDir)
	return l, errors.Join(err, setOOMScore(agentOOMScore))
}

func setOOMScore(score int) error {
	return os.WriteFile(oomScoreFile, []byte(strconv.Itoa(score)), 0)
}

type program struct {
	args, env []string
	dir       string
	account   account
	// files become descriptors 0, 1, 2 and so on.
	files    []*os.File
	oomScore int
	// terminal makes the first of the files its controlling terminal.
	terminal bool
}

type process struct {
	pid   int
	group cgroup
}

// launch words its failures as guest.ExitCode expects.
func (l *launcher) launch(p program) (*process, error) {
	env := p.account.environment(p.env)
	dir := p.account.workingDir(p.dir)
	if info, err := os.Stat(dir); err != nil || !info.IsDir() {
		return nil, fmt.Errorf("the working directory %s is not a directory", dir)
	}
	path, err := findProgram(p.args[0], env, dir)
	if err != nil {
		return nil, err
	}
	groupDir, err := os.MkdirTemp(workloadDir, "job-")
	if err != nil {
		return nil, fmt.Errorf("creating a cgroup: %w", err)
	}
	attr := &syscall.ProcAttr{Dir: dir, Env: env, Sys: &syscall.SysProcAttr{Setsid: true, Setctty: p.terminal, Credential: p.account.credential}}
	for _, file := range p.files {
		attr.Files = append(attr.Files, file.Fd())
	}
	started := &process{group: cgroup(groupDir)}
	start := l.forkInto
	if l.indirect.Load() {
		start = l.startIndirectly
	}
	if started.pid, err = start(groupDir, path, p, attr); err != nil {
		started.group.remove()
		if path == "/bin/sh" && errors.Is(err, unix.ENOENT) {
			err = fmt.Errorf("%w: this image has no shell, so give the command as a list of arguments", err)
		}
		return nil, fmt.Errorf("%s: %w", p.args[0], err)
	}
	return started, nil
}

func (l *launcher) forkInto(groupDir, path string, p program, attr *syscall.ProcAttr) (int, error) {
	// Programs read their own group's limits, so it must be open to every user.
	if err := errors.Join(os.Chmod(groupDir, 0o755), writeSetting(groupDir, "pids.max", l.tasksEach)); err != nil {
		return 0, err
	}
	group, err := unix.Open(groupDir, unix.O_DIRECTORY|unix.O_CLOEXEC, 0)
	if err != nil {
		return 0, err
	}
	defer unix.Close(group)
	attr.Sys.UseCgroupFD, attr.Sys.CgroupFD = true, group

	// The score is inherited, and setting it after the start would miss the first grandchildren.
	l.mu.Lock()
	defer l.mu.Unlock()
	if err := setOOMScore(p.oomScore); err != nil {
		return 0, err
	}
	defer func() { _ = setOOMScore(agentOOMScore) }()
	return syscall.ForkExec(path, p.args, attr)
}

// retire removes an ended command's group once its last process is gone.
func (l *launcher) retire(group cgroup) {
	l.mu.Lock()
	defer l.mu.Unlock()
	l.lingering = slices.DeleteFunc(append(l.lingering, group), cgroup.remove)
}

func (p *process) wait() int32 {
	var status unix.WaitStatus
	for {
		if _, err := unix.Wait4(p.pid, &status, 0, nil); !errors.Is(err, unix.EINTR) {
			return exitCode(status)
		}
	}
}

func exitCode(status unix.WaitStatus) int32 {
	if status.Signaled() {
		return -int32(status.Signal())
	}
	return int32(status.ExitStatus())
}

// findProgram searches the command's own PATH, not the agent's.
func findProgram(name string, env []string, dir string) (string, error) {
	if strings.Contains(name, "/") {
		return name, nil
	}
	search, _ := lookupEnv(env, "PATH")
	failure := fmt.Errorf("%.1000s: command not found in PATH (%s)", name, search)
	for _, directory := range filepath.SplitList(search) {
		path := filepath.Join(directory, name)
		if !filepath.IsAbs(path) {
			path = filepath.Join(dir, path)
		}
		if info, err := os.Stat(path); err == nil && info.Mode().IsRegular() {
			if info.Mode()&0o111 != 0 {
				return path, nil
			}
			failure = fmt.Errorf("%s: %w", path, unix.EACCES)
		}
	}
	return "", failure
}

func lookupEnv(env []string, name string) (string, bool) {
	for _, entry := range env {
		if value, ok := strings.CutPrefix(entry, name+"="); ok {
			return value, true
		}
	}
	return "", false
}
