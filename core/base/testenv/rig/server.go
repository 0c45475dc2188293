// Package rig runs what a cluster needs on loopback: etcd, a Kubernetes API server with the shipped manifests,
// and SeaweedFS for S3. It is for the tests and `make cluster`.
package rig

import (
	"errors"
	"fmt"
	"net"
	"os"
	"os/exec"
	"path/filepath"
	"runtime"
	"sync"
	"syscall"
	"time"
)

const patience = 5 * time.Minute

// ErrMissing means that `make` has found no conda to install the programs with.
var ErrMissing = errors.New("kube-apiserver, etcd and SeaweedFS are not installed: `make` does that if micromamba, mamba or conda is on PATH")

func program(name string) string { return filepath.Join(os.Getenv("FORKD_TEST_CLUSTER"), name) }

// Check says whether the programs are there.
func Check() error {
	if _, err := os.Stat(program("kube-apiserver")); err != nil {
		return ErrMissing
	}
	return nil
}

var given sync.Map

// FreePort returns each port once. They lie below those that the kernel hands out, so none is taken while its server is down.
func FreePort() string {
	for port := 20000 + os.Getpid()%100*100; ; port++ {
		if _, already := given.LoadOrStore(port, nil); already {
			continue
		} else if listener, err := net.Listen("tcp", fmt.Sprint("127.0.0.1:", port)); err == nil {
			listener.Close()
			return fmt.Sprint(port)
		}
	}
}

// Server is a program that can be stopped and started again.
type Server struct {
	// Args begin with the program's path. Env is added to this process's.
	Args, Env []string
	Log       string
	// Ready returns nil once it serves.
	Ready func() error

	process *os.Process
	exited  chan struct{}
}

// Start returns once the server is ready.
func (s *Server) Start() error {
	log, err := os.OpenFile(s.Log, os.O_WRONLY|os.O_CREATE|os.O_APPEND, 0o600)
	if err != nil {
		return err
	}
	defer log.Close()
	cmd, started, exited := exec.Command(s.Args[0], s.Args[1:]...), make(chan error), make(chan struct{})
	cmd.Stdout, cmd.Stderr, cmd.Dir, cmd.Env = log, log, filepath.Dir(s.Log), append(os.Environ(), s.Env...)
	// Ctrl-C must leave it until the nodes have stopped, and a crash must not leave it behind.
	cmd.SysProcAttr = &syscall.SysProcAttr{Setpgid: true, Pdeathsig: syscall.SIGKILL}
	go func() {
		runtime.LockOSThread() // the signal comes when this thread ends
		started <- cmd.Start()
		_ = cmd.Wait()
		close(exited)
	}()
	if err := <-started; err != nil {
		return err
	}
	s.process, s.exited = cmd.Process, exited
	return s.await(s.Ready)
}

func (s *Server) await(ready func() error) error {
	for deadline := time.After(patience); ; {
		err := ready()
		if err == nil {
			return nil
		}
		select {
		case <-time.After(100 * time.Millisecond):
			continue
		case <-s.exited:
		case <-deadline:
		}
		log, _ := os.ReadFile(s.Log)
		return fmt.Errorf("%s did not start: %w\n%s", filepath.Base(s.Args[0]), err, log[max(len(log)-3000, 0):])
	}
}

// Stop kills the server, as a crash would.
func (s *Server) Stop() {
	if s.process != nil {
		_ = s.process.Kill()
		<-s.exited
	}
}
