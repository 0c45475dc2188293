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

	"github.com/forkd/forkd/core/guest/agent/inside"
)

const (
	workerName = "forkd-agent"
	workerArg  = "worker"
)

// Main runs the agent. It returns only on failure.
func Main() error {
	if len(os.Args) > 1 && os.Args[1] == becomeArg {
		return become(os.Args[2:])
	}
	if len(os.Args) > 0 && path.Base(os.Args[0]) == commandName {
		os.Exit(inside.Command(os.Args[1:]))
	}
	log.SetFlags(0)
	log.SetPrefix("forkd-agent: ")
	// Caught and dropped, not ignored: commands would inherit an ignored signal.
	signal.Notify(make(chan os.Signal, 1), unix.SIGHUP, unix.SIGINT, unix.SIGQUIT, unix.SIGTERM, unix.SIGABRT)
	switch {
	case os.Getpid() == 1 && len(os.Args) > 0 && os.Args[0] == "/init":
		if err := boot(); err != nil {
			return err
		}
		return supervise()
	case os.Getppid() == 1 && len(os.Args) == 2 && os.Args[1] == workerArg:
		return work()
	case len(os.Args) == 2 && os.Args[1] == volumesArg:
		return serveVolumes()
	}
	return errors.New("this program runs only as a forkd guest's init")
}

func supervise() error {
	for {
		worker, err := syscall.ForkExec("/proc/self/exe", []string{workerName, workerArg},
			// Preemption by signal would fire on every wake, when each step looks slow to the runtime.
			&syscall.ProcAttr{Env: []string{"GODEBUG=asyncpreemptoff=1", writtenVariable + "=" + writtenFiles}, Files: []uintptr{0, 1, 2}, Sys: &syscall.SysProcAttr{Setsid: true}})
		if err != nil {
			return fmt.Errorf("starting the worker: %w", err)
		}
		log.Printf("the worker ended with status %d; starting another", exitCode(reapUntil(worker)))
		time.Sleep(100 * time.Millisecond)
	}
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
	launcher, err := newLauncher()
	if err != nil {
		return err
	}
	identity, err := openIdentity()
	if err != nil {
		return err
	}
	s := newServer(launcher, identity)
	if err := s.desk.Listen(); err != nil {
		log.Printf("opening the socket for the outbox and forks: %v", err)
	}
	return listen(s)
}
