package agent

import (
	"fmt"
	"slices"
	"strings"
	"time"

	"golang.org/x/sys/unix"

	"github.com/forkd/forkd/core/guest/wire"
)

const (
	maxRunning = 1024
	// Of the processes that have ended, this many are remembered, with this much output in all.
	maxEnded, maxEndedBytes = 256, 8 << 20
	// describedArgs keeps a list of all processes within one reply.
	describedArgs = 512
)

func shorten(args []string) (short []string) {
	for left := describedArgs; len(short) < len(args) && left > 0; {
		arg := args[len(short)]
		short = append(short, strings.Clone(strings.ToValidUTF8(arg[:min(len(arg), left)], "")))
		left -= len(arg) + 3 // with what it takes to encode
	}
	return short
}

func describeAll(jobs ...*job) *wire.Reply_Processes {
	list := &wire.Processes{}
	for _, j := range jobs {
		j.mu.Lock()
		list.Processes = append(list.Processes, &wire.Process{
			Job: j.kept.id, Pid: int32(j.pid), Args: j.kept.args, Keep: j.kept.keep, Terminal: j.terminal != nil,
			StartedUnixNanos: j.began.UnixNano(), OutputOffset: j.end, InputOffset: j.input.offset.Load(), Exit: j.exit,
		})
		j.mu.Unlock()
	}
	return &wire.Reply_Processes{Processes: list}
}

// processes returns the oldest first.
func (s *server) processes() (jobs []*job) {
	s.mu.Lock()
	defer s.mu.Unlock()
	_ = s.evictEnded()
	for _, j := range s.jobs {
		if j.kept != nil {
			jobs = append(jobs, j)
		}
	}
	slices.SortFunc(jobs, func(a, b *job) int { return a.began.Compare(b.began) })
	return jobs
}

// evictEnded forgets the processes that ended longest ago, and fails if no more may run. It needs mu.
func (s *server) evictEnded() error {
	var ended []*job
	running := 0
	for _, j := range s.jobs {
		j.mu.Lock()
		if j.kept != nil && j.exit != nil {
			ended = append(ended, j)
		} else if j.kept != nil {
			running++
		}
		j.mu.Unlock()
	}
	slices.SortFunc(ended, func(a, b *job) int { return b.kept.endedAt.Compare(a.kept.endedAt) })
	left := uint64(maxEndedBytes)
	for i, j := range ended {
		j.mu.Lock()
		switch {
		case j.kept.hasReader() && !j.kept.delivered && i < maxRunning:
		case i >= maxEnded:
			delete(s.jobs, j.kept.id)
		default:
			size := min(j.end-j.first, left)
			j.dropBefore(j.end - size)
			left -= size
		}
		j.mu.Unlock()
	}
	if running >= maxRunning {
		return invalid(fmt.Sprintf("the guest has its limit of %d running processes", maxRunning))
	}
	return nil
}

func (s *server) control(request *wire.Control) (*job, error) {
	j, err := s.job(request.GetJob())
	if err != nil || j.kept == nil {
		return nil, errUnknownJob
	}
	<-j.launched
	switch action := request.GetAction().(type) {
	case *wire.Control_Acknowledged:
		j.mu.Lock()
		defer j.mu.Unlock()
		j.acknowledge(action.Acknowledged)
	case *wire.Control_Detach:
		j.dropReaders()
	case *wire.Control_Resize:
		if j.terminal == nil {
			return nil, invalid("the process has no terminal")
		}
		onOpen(j.terminal, func(fd int) { err = setWindow(fd, action.Resize) })
	case *wire.Control_Signal:
		if s.isNew(request.GetId()) {
			err = j.signal(unix.Signal(action.Signal))
		}
	case *wire.Control_Kill:
		j.stop(false)
		j.mu.Lock()
		defer j.mu.Unlock()
		for deadline := time.Now().Add(2 * killTimeout); j.exit == nil && time.Now().Before(deadline); {
			j.waitUntil(deadline)
		}
	}
	return j, err
}

func (s *server) isNew(control uint64) bool {
	s.mu.Lock()
	defer s.mu.Unlock()
	seen := s.controls.has(control)
	s.controls.add(control)
	return !seen
}

func (j *job) signal(signal unix.Signal) error {
	j.mu.Lock()
	group, ended := j.pid, j.exit != nil || j.ending
	j.mu.Unlock()
	switch {
	case ended:
		return nil
	case group == 0 && (signal == unix.SIGINT || signal == unix.SIGTERM || signal == unix.SIGKILL):
		j.stop(false)
		return nil
	case group == 0:
		return invalid("code and the commands of a session can only be interrupted: send INT")
	case j.terminal != nil:
		onOpen(j.terminal, func(fd int) {
			if foreground, err := unix.IoctlGetUint32(fd, unix.TIOCGPGRP); err == nil && foreground > 1 {
				group = int(foreground)
			}
		})
	}
	_ = unix.Kill(-group, signal) // it may just have ended
	return nil
}

// isBusy goes by cgroups, which also hold the commands that were inherited and have no job any more.
func (s *server) isBusy(interpreter *wire.Pong) bool {
	expected := s.sessions.resting()
	if interpreter.GetInterpreterPid() != 0 {
		expected++
	}
	for _, j := range s.processes() {
		j.mu.Lock()
		if j.kept.keep == wire.Keep_KEEP_SERVICE && j.exit == nil {
			expected++
		}
		j.mu.Unlock()
	}
	return len(s.interpreter.slot) > 0 || s.launcher.populated() > expected
}
