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
	jobPrefix     = "job-"
)

// launcher starts programs, each in a cgroup of its own under the workload group.
type launcher struct {
	// tasksEach leaves part of the workload's processes to the next command.
	tasksEach int
	// indirect is set while there are volumes. See startIndirectly.
	indirect atomic.Bool
	// commands has the job of each group whose command still runs.
	commands sync.Map
	// oomScore stays open, since a thread that is in a container has no /proc/self.
	oomScore *os.File

	mu sync.Mutex
	// lingering are groups whose command has ended and left processes behind.
	lingering []cgroup
}

func newLauncher() (*launcher, error) {
	// Groups of an earlier worker: their processes run on, as background jobs do.
	l := &launcher{tasksEach: workloadTasks() / 2, lingering: jobGroups()}
	_, absent := os.Stat(workloadDir)
	var err error
	l.oomScore, err = os.OpenFile(oomScoreFile, os.O_WRONLY, 0)
	return l, errors.Join(absent, err, protectFromOOMKiller())
}

func protectFromOOMKiller() error {
	return os.WriteFile(oomScoreFile, []byte(strconv.Itoa(agentOOMScore)), 0)
}

func (l *launcher) setOOMScore(score int) error {
	_, err := l.oomScore.WriteAt([]byte(strconv.Itoa(score)), 0)
	return err
}

// jobGroups leaves out the groups of systemd's units and of containers.
func jobGroups() []cgroup {
	return slices.DeleteFunc(cgroup(workloadDir).children(), func(group cgroup) bool { return !group.isJob() })
}

func (g cgroup) isJob() bool { return strings.HasPrefix(string(g), workloadDir+"/"+jobPrefix) }

// populated counts the commands and interpreters that still have a process.
func (l *launcher) populated() (count int) {
	l.mu.Lock()
	inContainers := slices.Clone(l.lingering)
	l.mu.Unlock()
	for group := range l.commands.Range {
		inContainers = append(inContainers, group.(cgroup))
	}
	for _, group := range append(jobGroups(), slices.DeleteFunc(inContainers, cgroup.isJob)...) {
		count += group.counter("cgroup.events", "populated")
	}
	return count
}

type program struct {
	// env is the whole environment.
	args, env []string
	dir       string
	account   account
	// files become descriptors 0, 1, 2 and so on.
	files    []*os.File
	oomScore int
	// terminal makes the first of the files its controlling terminal.
	terminal bool
	// container is nil for the guest itself.
	container *container
}

type process struct {
	pid   int
	group cgroup
}

// launch words its failures as guest.ExitCode expects.
func (l *launcher) launch(p program) (*process, error) {
	group, fd, err := l.newGroup(p.container)
	if err != nil {
		return nil, fmt.Errorf("creating a cgroup: %w", err)
	}
	defer unix.Close(fd)
	started := &process{group: group}
	err = p.container.enter(func() (err error) {
		started.pid, err = l.start(p, fd)
		return err
	})
	if err != nil {
		group.remove()
		return nil, err
	}
	return started, nil
}

// newGroup also returns the group's directory, open. Below a container's group, its limits and its rules for devices hold.
func (l *launcher) newGroup(within *container) (cgroup, int, error) {
	parent := workloadDir
	if within != nil {
		parent = string(within.group)
	}
	dir, err := os.MkdirTemp(parent, jobPrefix)
	if err != nil {
		return "", 0, err
	}
	// Programs read their own group's limits, so it must be open to every user.
	if err = os.Chmod(dir, 0o755); err == nil && within == nil {
		err = writeSetting(dir, "pids.max", l.tasksEach)
	}
	var fd int
	if err == nil {
		fd, err = unix.Open(dir, unix.O_DIRECTORY|unix.O_CLOEXEC, 0)
	}
	if err != nil {
		cgroup(dir).remove()
	}
	return cgroup(dir), fd, err
}

func (l *launcher) start(p program, group int) (int, error) {
	dir := p.account.workingDir(p.dir)
	if info, err := os.Stat(dir); err != nil || !info.IsDir() {
		return 0, fmt.Errorf("the working directory %s is not a directory", dir)
	}
	path, err := findProgram(p.args[0], p.env, dir)
	if err != nil {
		return 0, err
	}
	attr := &syscall.ProcAttr{Dir: dir, Env: p.env, Sys: &syscall.SysProcAttr{
		Setsid: true, Setctty: p.terminal, Credential: p.account.credential, UseCgroupFD: true, CgroupFD: group,
	}}
	for _, file := range p.files {
		attr.Files = append(attr.Files, file.Fd())
	}
	start := l.fork
	if l.indirect.Load() {
		start = l.startIndirectly
	}
	if err := p.container.confine(); err != nil {
		return 0, err
	}
	pid, err := start(path, p, attr)
	if path == "/bin/sh" && errors.Is(err, unix.ENOENT) {
		err = fmt.Errorf("%w: this image has no shell, so give the command as a list of arguments", err)
	}
	if err != nil {
		return 0, fmt.Errorf("%s: %w", p.args[0], err)
	}
	return pid, nil
}

func (l *launcher) fork(path string, p program, attr *syscall.ProcAttr) (int, error) {
	// The score is inherited, and setting it after the start would miss the first grandchildren.
	l.mu.Lock()
	defer l.mu.Unlock()
	if err := l.setOOMScore(p.oomScore); err != nil {
		return 0, err
	}
	defer func() { _ = l.setOOMScore(agentOOMScore) }()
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
