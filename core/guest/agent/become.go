package agent

import (
	"errors"
	"io"
	"os"
	"slices"
	"strconv"
	"syscall"

	"golang.org/x/sys/unix"
)

const (
	becomeArg = "become"
	// envMask keeps a command's variables, such as GODEBUG, from the runtime that starts it.
	envMask = "_"
)

// startIndirectly is fork by way of a copy of the agent, which becomes the program.
// Go stands still from fork to exec. If the program or its directory were on a volume,
// the exec would wait for this process to pass on its calls, for ever.
func (l *launcher) startIndirectly(path string, p program, attr *syscall.ProcAttr) (int, error) {
	failure, report, err := os.Pipe()
	if err != nil {
		return 0, err
	}
	defer failure.Close()
	p.args = slices.Concat([]string{workerName, becomeArg, strconv.Itoa(len(attr.Files)), attr.Dir, path}, p.args)
	masked := make([]string, len(attr.Env))
	for i, entry := range attr.Env {
		masked[i] = envMask + entry
	}
	pid, err := l.fork("/proc/self/exe", p, &syscall.ProcAttr{Env: masked, Files: append(attr.Files, report.Fd()), Sys: attr.Sys})
	report.Close()
	if err != nil {
		return 0, err
	}
	if errno, _ := io.ReadAll(failure); len(errno) > 0 {
		(&process{pid: pid}).wait()
		return 0, syscall.Errno(errno[0])
	}
	return pid, nil
}

// become takes the descriptor to report a failure on, a directory, a program and its arguments.
func become(args []string) error {
	if len(args) < 4 {
		return errors.New("too few arguments")
	}
	report, err := strconv.Atoi(args[0])
	if err != nil {
		return err
	}
	unix.CloseOnExec(report)
	env := os.Environ()
	for i, entry := range env {
		env[i] = entry[len(envMask):]
	}
	if err = unix.Chdir(args[1]); err == nil {
		err = syscall.Exec(args[2], args[3:], env)
	}
	errno, _ := errors.AsType[syscall.Errno](err)
	_, _ = unix.Write(report, []byte{byte(errno)})
	os.Exit(1) // the worker words the failure
	return nil
}
