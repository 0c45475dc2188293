package agent

import (
	"errors"
	"fmt"
	"os"
	"path"
	"path/filepath"
	"strings"

	"golang.org/x/sys/unix"

	"github.com/forkd/forkd/core/guest/agent/inside"
	"github.com/forkd/forkd/core/guest/wire"
)

const (
	commandName = "forkd"
	commandPath = identityDir + "/bin/" + commandName
	modulesDir  = identityDir + "/lib"
)

// installTools gives the guest's programs the forkd command, which is this program's mount, and the Python module.
func installTools(self int) error {
	defer unix.Close(self)
	err := errors.Join(
		os.MkdirAll(path.Dir(commandPath), 0o755), os.WriteFile(commandPath, nil, 0o755),
		unix.MoveMount(self, "", unix.AT_FDCWD, commandPath, unix.MOVE_MOUNT_F_EMPTY_PATH),
		unix.Mount("", commandPath, "", unix.MS_REMOUNT|unix.MS_BIND|unix.MS_RDONLY, ""),
		os.MkdirAll(modulesDir, 0o755), os.WriteFile(modulesDir+"/forkd.py", inside.PythonModule, 0o644),
	)
	_ = os.Symlink(commandPath, "/usr/local/bin/"+commandName) // an image may have its own, or no such directory
	// Unlike PYTHONPATH, a .pth file comes after the packages that are installed.
	for _, pattern := range []string{"/usr/lib/python3*/*-packages", "/usr/local/lib/python3*/*-packages", "/opt/*/lib/python3*/site-packages"} {
		dirs, _ := filepath.Glob(pattern)
		for _, dir := range dirs {
			if pth := dir + "/forkd-guest.pth"; unix.Access(pth, unix.F_OK) != nil {
				_ = os.WriteFile(pth, []byte(modulesDir+"\n"), 0o644)
			}
		}
	}
	return err
}

// endOfWork returns a function that waits for the command or the code that a process is part of.
// It is nil for a process that has outlived both.
func (s *server) endOfWork(pid int) func() *wire.Exit {
	text, _ := os.ReadFile(fmt.Sprintf("/proc/%d/cgroup", pid))
	group := cgroup(cgroupRoot + strings.TrimSpace(strings.TrimPrefix(string(text), "0::")))
	var j *job
	if found, ok := s.launcher.commands.Load(group); ok {
		j = found.(*job)
	} else if p := s.interpreter.python.Load(); p != nil && p.group == group {
		j = p.job.Load()
	}
	if j == nil {
		return nil
	}
	return func() *wire.Exit {
		j.mu.Lock()
		defer j.mu.Unlock()
		for j.exit == nil {
			j.changed.Wait()
		}
		return j.exit
	}
}
