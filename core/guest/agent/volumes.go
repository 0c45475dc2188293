package agent

import (
	"bufio"
	"errors"
	"fmt"
	"math/rand/v2"
	"os"
	"slices"
	"sync"
	"sync/atomic"
	"syscall"

	"golang.org/x/sys/unix"
	"google.golang.org/protobuf/encoding/protodelim"

	"github.com/forkd/forkd/core/guest/agent/volumefs"
	"github.com/forkd/forkd/core/guest/wire"
)

const volumesArg = "volumes"

var errNoVolumes = errors.New("the process that serves volumes is not running")

// serveVolumes is the process that serves FUSE. It is not the worker, which uses the mounts itself.
func serveVolumes() error {
	_ = os.WriteFile("/proc/self/comm", []byte("forkd-volumes"), 0)
	if err := protectFromOOMKiller(); err != nil {
		return err
	}
	return volumefs.Serve(os.Stdin)
}

// volumes starts that process when it is first needed.
type volumes struct {
	// mu is held through each order to the process.
	mu    sync.Mutex
	paths []string
	relay atomic.Pointer[volumeRelay]
}

// running returns nil if the process is not.
func (v *volumes) running() *volumeRelay {
	if relay := v.relay.Load(); relay != nil && !isClosed(relay.ended) {
		return relay
	}
	return nil
}

func (v *volumes) mount(request *wire.Mounts) (err error) {
	v.mu.Lock()
	defer v.mu.Unlock()
	relay := v.running()
	if relay == nil {
		v.detach()
		if relay, err = startVolumeRelay(); err != nil {
			return fmt.Errorf("starting the process that serves volumes: %w", err)
		}
		v.relay.Store(relay)
	}
	v.paths = nil
	for _, mount := range request.GetMounts() {
		v.paths = append(v.paths, mount.GetPath())
	}
	return relay.order(&wire.VolumeFrame{Content: &wire.VolumeFrame_Mounts{Mounts: request}})
}

func (v *volumes) flush() error {
	v.mu.Lock()
	defer v.mu.Unlock()
	if relay := v.running(); relay != nil {
		return relay.order(&wire.VolumeFrame{Content: &wire.VolumeFrame_Flush{Flush: &wire.FlushVolumes{}}})
	}
	return nil
}

func (v *volumes) exchange(request *wire.Exchange) (*wire.VolumeCalls, error) {
	if relay := v.running(); relay != nil {
		return relay.exchange(request)
	}
	return nil, errNoVolumes
}

// drop unmounts all, and reports whether there was anything. Files that are open fail from here on.
func (v *volumes) drop() bool {
	if relay := v.running(); relay != nil {
		_ = relay.process.Kill()
		<-relay.ended
	}
	v.mu.Lock()
	defer v.mu.Unlock()
	defer v.detach()
	return len(v.paths) > 0
}

func (v *volumes) detach() {
	for _, path := range v.paths {
		_ = unix.Unmount(path, unix.MNT_DETACH)
	}
	v.paths = nil
}

// volumeRelay keeps the calls of one run of the process until the host has answered them.
type volumeRelay struct {
	server  uint64
	process *os.Process
	socket  *os.File
	done    chan string
	ended   chan struct{}

	mu      sync.Mutex
	changed sync.Cond
	pending []*wire.VolumeCall
	// exchanges counts them, so that each can end the wait of the last, whose caller is gone.
	exchanges int
}

func startVolumeRelay() (*volumeRelay, error) {
	ends, err := unix.Socketpair(unix.AF_UNIX, unix.SOCK_STREAM|unix.SOCK_CLOEXEC|unix.SOCK_NONBLOCK, 0)
	if err != nil {
		return nil, err
	}
	for _, end := range ends {
		_ = unix.SetsockoptInt(end, unix.SOL_SOCKET, unix.SO_SNDBUFFORCE, wire.MaxVolumeData)
	}
	ours, theirs := os.NewFile(uintptr(ends[0]), "volumes"), os.NewFile(uintptr(ends[1]), "worker")
	defer theirs.Close()
	process, err := os.StartProcess("/proc/self/exe", []string{workerName, volumesArg},
		&os.ProcAttr{Files: []*os.File{theirs, os.Stdout, os.Stderr}, Sys: &syscall.SysProcAttr{Setsid: true}})
	if err != nil {
		ours.Close()
		return nil, err
	}
	r := &volumeRelay{server: rand.Uint64(), process: process, socket: ours, done: make(chan string, 1), ended: make(chan struct{})}
	r.changed.L = &r.mu
	go r.receive()
	return r, nil
}

func (r *volumeRelay) receive() {
	for frames := bufio.NewReader(r.socket); ; {
		frame := new(wire.VolumeFrame)
		if protodelim.UnmarshalFrom(frames, frame) != nil {
			break
		}
		if frame.GetCall() == nil {
			r.done <- frame.GetDone()
			continue
		}
		r.mu.Lock()
		r.pending = append(r.pending, frame.GetCall())
		r.changed.Broadcast()
		r.mu.Unlock()
	}
	r.socket.Close()
	_, _ = r.process.Wait()
	r.mu.Lock()
	defer r.mu.Unlock()
	close(r.ended)
	r.changed.Broadcast()
}

func (r *volumeRelay) order(frame *wire.VolumeFrame) error {
	if err := volumefs.Send(r.socket, frame); err != nil {
		return err
	}
	select {
	case failure := <-r.done:
		if failure != "" {
			return invalid(failure)
		}
		return nil
	case <-r.ended:
		return errNoVolumes
	}
}

func (r *volumeRelay) exchange(request *wire.Exchange) (*wire.VolumeCalls, error) {
	r.mu.Lock()
	defer r.mu.Unlock()
	for _, answer := range request.GetAnswers() {
		// One that comes again finds no call.
		if at := slices.IndexFunc(r.pending, func(call *wire.VolumeCall) bool { return call.GetId() == answer.GetId() }); at >= 0 {
			r.pending = slices.Delete(r.pending, at, at+1)
			if err := volumefs.Send(r.socket, &wire.VolumeFrame{Content: &wire.VolumeFrame_Answer{Answer: answer}}); err != nil {
				return nil, err
			}
		}
	}
	r.exchanges++
	r.changed.Broadcast()
	for turn := r.exchanges; request.GetWait() && len(r.pending) == 0 && turn == r.exchanges && !isClosed(r.ended); {
		r.changed.Wait()
	}
	calls, room := &wire.VolumeCalls{Server: r.server}, wire.MaxVolumeData
	for _, call := range r.pending[:min(len(r.pending), wire.MaxVolumeCalls)] {
		if room -= len(call.GetData()); room < 0 {
			break
		}
		calls.Calls = append(calls.Calls, call)
	}
	return calls, nil
}
