// Package agent is the guest's side of the channel. As PID 1 it only mounts,
// reaps orphans and supervises a second copy of itself, the worker, which runs
// the jobs: a reaper in the same process would steal their exit codes.
//
// Under emulation a child translates anew every instruction that it runs, so
// the path from waking to the first result is kept short on purpose.
package agent

import (
	"errors"
	"fmt"
	"log"
	"os"
	"os/signal"
	"path"
	"runtime"
	"sync"
	"syscall"
	"time"

	"golang.org/x/sys/unix"

	"github.com/forkd/forkd/core/guest/agent/files"
	"github.com/forkd/forkd/core/guest/agent/inside"
	"github.com/forkd/forkd/core/guest/agent/renewal"
)

const (
	workerName = "forkd-agent"
	workerArg  = "worker"
	// supervisedVariable marks the copies that a supervisor starts.
	supervisedVariable = "FORKD_SUPERVISED"
	// They have the overlay's upper half as this descriptor.
	upperFD   = 3
	upperPath = "/proc/self/fd/3"
)

// Main runs the agent. It returns only on failure.
func Main() error {
	if len(os.Args) > 1 && os.Args[1] == becomeArg {
		return become(os.Args[2:])
	}
	switch name := path.Base(append(os.Args, "")[0]); {
	case name == modprobeName:
		return modprobe(os.Args[len(os.Args)-1])
	case name == commandName && len(os.Args) == 2 && os.Args[1] == systemdArg:
		return startSystemd()
	case name == commandName:
		os.Exit(inside.Command(os.Args[1:]))
	}
	log.SetFlags(0)
	log.SetPrefix("forkd-agent: ")
	// Caught and dropped, not ignored: commands would inherit an ignored signal.
	signal.Notify(make(chan os.Signal, 1), unix.SIGHUP, unix.SIGINT, unix.SIGQUIT, unix.SIGTERM, unix.SIGABRT)
	switch {
	case os.Getpid() == 1 && len(os.Args) > 0 && os.Args[0] == "/init":
		upper, err := boot()
		if err != nil {
			return err
		}
		s := &supervisor{upper: upper}
		go s.yieldToSystemd()
		return s.run()
	case os.Getenv(supervisedVariable) != "" && len(os.Args) == 2 && os.Args[1] == workerArg:
		return work()
	case os.Getenv(supervisedVariable) != "" && len(os.Args) == 3 && os.Args[1] == supervisorArg:
		return takeOverSupervision(os.Args[2])
	case len(os.Args) == 2 && os.Args[1] == volumesArg:
		return serveVolumes()
	}
	return errors.New("this program runs only as a forkd guest's init")
}

// supervisor keeps a worker running.
type supervisor struct {
	upper int
	// mu is held while a worker is started.
	mu     sync.Mutex
	worker int
}

func (s *supervisor) run() (err error) {
	for {
		s.mu.Lock()
		s.worker, err = s.startCopy(workerArg)
		s.mu.Unlock()
		if err != nil {
			return fmt.Errorf("starting the worker: %w", err)
		}
		log.Printf("the worker ended with status %d; starting another", exitCode(reapUntil(s.worker)))
		time.Sleep(100 * time.Millisecond)
	}
}

func (s *supervisor) startCopy(args ...string) (int, error) {
	return syscall.ForkExec("/proc/self/exe", append([]string{workerName}, args...), &syscall.ProcAttr{
		// Preemption by signal would fire on every wake, when each step looks slow to the runtime.
		Env:   []string{"GODEBUG=asyncpreemptoff=1", supervisedVariable + "=1"},
		Files: []uintptr{0, 1, 2, upperFD: uintptr(s.upper)}, Sys: &syscall.SysProcAttr{Setsid: true},
	})
}

func reapUntil(worker int) unix.WaitStatus {
	for {
		var status unix.WaitStatus
		if pid, _ := unix.Wait4(-1, &status, 0, nil); pid == worker {
			return status
		}
	}
}

// spareThreads leaves the runtime with idle threads, so that no child has to make them.
func spareThreads() {
	const count = 6
	var locked sync.WaitGroup
	locked.Add(count)
	for range count {
		go func() {
			runtime.LockOSThread()
			defer runtime.UnlockOSThread()
			locked.Done()
			locked.Wait()
		}()
	}
}

func work() error {
	// Started through /proc/self/exe, the worker would be listed as "exe".
	_ = os.WriteFile("/proc/self/comm", []byte(workerName), 0)
	spareThreads()
	unix.CloseOnExec(upperFD)
	if err := files.WorkFromProc(); err != nil {
		return err
	}
	launcher, err := newLauncher()
	if err != nil {
		return err
	}
	identity, err := openIdentity()
	if err != nil {
		return err
	}
	s := newServer(launcher, identity)
	s.connections = renewal.WatchConnections(nicName, s.running.List)
	if err := s.desk.Listen(); err != nil {
		log.Printf("opening the socket for the outbox and forks: %v", err)
	}
	return listen(s)
}
