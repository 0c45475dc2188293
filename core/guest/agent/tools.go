package agent

import (
	"errors"
	"os"
	"path"
	"path/filepath"

	"golang.org/x/sys/unix"

	"github.com/forkd/forkd/core/guest/agent/files"
	"github.com/forkd/forkd/core/guest/agent/inside"
	"github.com/forkd/forkd/core/guest/wire"
)

const (
	commandName = "forkd"
	commandPath = wire.CommandPath
	modulesDir  = identityDir + "/lib"
	profilePath = identityDir + "/profile.sh"
)

// keepPath runs after /etc/profile has reset PATH, and gives a login shell the one that it was started with.
const keepPath = `if [ -n "${BASH_VERSION-}" ]; then
	while IFS= read -r -d '' forkd_entry; do
		case $forkd_entry in PATH=*) PATH=${forkd_entry#PATH=} ;; esac
	done
else
	forkd_entry=$(tr '\0' '\n' | sed -n 's/^PATH=//p')
	PATH=${forkd_entry:-$PATH}
fi 2>/dev/null </proc/$$/environ
unset forkd_entry
`

// installTools gives the guest's programs the forkd command, which is this program's mount, and the Python module.
func installTools(self int) error {
	defer unix.Close(self)
	err := errors.Join(
		os.MkdirAll(path.Dir(commandPath), 0o755), os.WriteFile(commandPath, nil, 0o755),
		unix.MoveMount(self, "", unix.AT_FDCWD, commandPath, unix.MOVE_MOUNT_F_EMPTY_PATH),
		unix.Mount("", commandPath, "", unix.MS_REMOUNT|unix.MS_BIND|unix.MS_RDONLY, ""),
		os.MkdirAll(modulesDir, 0o755), os.WriteFile(modulesDir+"/forkd.py", inside.PythonModule, 0o644),
		os.WriteFile(profilePath, []byte(keepPath), 0o644),
	)
	// An image may have its own, or no such directory.
	_ = errors.Join(os.Symlink(commandPath, "/usr/local/bin/"+commandName), os.Symlink(profilePath, "/etc/profile.d/00-forkd-path.sh"))
	// Unlike PYTHONPATH, a .pth file comes after the packages that are installed.
	for _, pattern := range []string{"/usr/lib/python3*/*-packages", "/usr/local/lib/python3*/*-packages", "/opt/*/lib/python3*/site-packages"} {
		dirs, _ := filepath.Glob(pattern)
		for _, dir := range dirs {
			if pth := dir + "/" + files.PathFileName; unix.Access(pth, unix.F_OK) != nil {
				_ = os.WriteFile(pth, []byte(modulesDir+"\n"), 0o644)
			}
		}
	}
	return err
}

// endOfWork returns a function that waits for the command or the code that a process is part of.
// It is nil for a process that has outlived both.
func (s *server) endOfWork(pid int) func() *wire.Exit {
	group := cgroupOf(pid)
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
