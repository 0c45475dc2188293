package agent

import (
	"errors"
	"os"
	"sync"
	"syscall"
	"unsafe"

	"golang.org/x/sys/unix"

	"github.com/forkd/forkd/core/guest/wire"
)

const pipeReadSize = 64 << 10

var pipeBuffers = sync.Pool{New: func() any { return new([pipeReadSize]byte) }}

// outputPipe carries one stream of a program to a job. It reads until the last
// writer is gone, so that a background job is not killed for printing.
type outputPipe struct {
	raw    syscall.RawConn
	stream wire.Stream
	// target returns nil while there is no job.
	target func() *job
	// backlog, if set, is the most that can be pending where the kernel does not count it.
	backlog int
	// moving is held while bytes are between the pipe and the job. It guards moved.
	moving sync.Mutex
	moved  int
}

// pumpFrom takes over the agent's end of a pipe or a terminal.
func pumpFrom(ours *os.File, stream wire.Stream, target func() *job) *outputPipe {
	raw, _ := ours.SyscallConn() // it fails only for a nil file
	p := &outputPipe{raw: raw, stream: stream, target: target}
	go func() {
		defer ours.Close()
		_ = raw.Read(p.pump)
	}()
	return p
}

// pump reports whether the pipe has ended.
func (p *outputPipe) pump(fd uintptr) bool {
	for {
		p.moving.Lock()
		n, err := p.move(fd, blockSize)
		p.moving.Unlock()
		if n <= 0 && !errors.Is(err, unix.EINTR) {
			return !errors.Is(err, unix.EAGAIN)
		}
	}
}

func (p *outputPipe) move(fd uintptr, limit int) (n int, err error) {
	read := func(space []byte) int {
		n, err = unix.Read(int(fd), space[:min(limit, len(space))])
		return n
	}
	if j := p.target(); j == nil || !j.fill(p.stream, read) {
		buffer := pipeBuffers.Get().(*[pipeReadSize]byte)
		defer pipeBuffers.Put(buffer)
		read(buffer[:])
		if j := p.target(); j != nil && n > 0 { // the next one may have begun meanwhile
			j.write(p.stream, buffer[:n])
		}
	}
	// A program that writes much gets a larger pipe, and so takes fewer turns with the agent.
	if p.moved < blockSize && p.moved+n >= blockSize {
		_, _ = unix.FcntlInt(fd, unix.F_SETPIPE_SZ, blockSize)
	}
	p.moved += max(n, 0)
	return n, err
}

// flush delivers what has been written so far, and does not wait for more: a
// background job may hold the pipe open, or write to it without end.
func (p *outputPipe) flush() {
	p.moving.Lock()
	defer p.moving.Unlock()
	_ = p.raw.Control(func(fd uintptr) {
		var queued int32
		_, _, _ = unix.RawSyscall(unix.SYS_IOCTL, fd, unix.TIOCINQ, uintptr(unsafe.Pointer(&queued))) // raw, as in quietFile
		for pending := max(int(queued), p.backlog); pending > 0; {
			n, _ := p.move(fd, pending)
			if n <= 0 {
				return
			}
			pending -= n
		}
	})
}

// stdio is a program's first three descriptors.
type stdio struct {
	files   []*os.File
	outputs []*outputPipe
}

// newStdio takes over stdin, or uses /dev/null if that is nil.
func newStdio(stdin *os.File, target func() *job) (s *stdio, err error) {
	if stdin == nil {
		if stdin, err = os.Open(os.DevNull); err != nil {
			return nil, err
		}
	}
	s = &stdio{files: []*os.File{stdin}}
	for _, stream := range []wire.Stream{wire.Stream_STREAM_STDOUT, wire.Stream_STREAM_STDERR} {
		ours, theirs, err := os.Pipe()
		if err != nil {
			s.closeProgramEnds()
			return nil, err
		}
		s.files = append(s.files, theirs)
		s.outputs = append(s.outputs, pumpFrom(ours, stream, target))
	}
	return s, nil
}

func (s *stdio) closeProgramEnds() {
	for _, file := range s.files {
		file.Close()
	}
}

func (s *stdio) flush() {
	for _, pipe := range s.outputs {
		pipe.flush()
	}
}
