package guesttest

import (
	"errors"
	"fmt"
	"net"
	"slices"

	"github.com/forkd/forkd/core/guest/wire"
)

const (
	interpreterPid     = 100
	rememberedReleases = 256
)

var errUnknownJob = errors.New("no such job")

// invalid is an error that is the caller's mistake.
type invalid string

func (e invalid) Error() string { return string(e) }

// session is one connection. Its methods but answer need the guest's mu.
type session struct {
	*Guest
	closed bool
}

// await returns true once the agent runs and ready holds, or false when nobody is left to tell.
func (s *session) await(ready func() bool) bool {
	s.advance()
	for !s.closed && !s.ended {
		if !s.paused && !s.hung && ready() {
			return true
		}
		s.changed.Wait()
	}
	return false
}

func always() bool { return true }

func (s *session) answer(conn net.Conn, reply func() []byte) {
	var frame []byte
	s.mu.Lock()
	if s.await(always) {
		frame = reply()
	}
	alive := s.await(always)
	if s.mu.Unlock(); alive {
		_, _ = conn.Write(frame) // the host asks again on its next connection
	}
}

func (s *session) handle(request *wire.Request) *wire.Reply {
	for _, id := range request.GetRelease() {
		s.release(id)
	}
	reply := &wire.Reply{Id: request.GetId()}
	if err := s.dispatch(request, reply); err != nil {
		if reply.Error = err.Error(); errors.Is(err, errUnknownJob) {
			reply.Refusal = wire.Refusal_REFUSAL_UNKNOWN_JOB
		} else if errors.As(err, new(invalid)) {
			reply.Refusal = wire.Refusal_REFUSAL_INVALID
		}
	}
	return reply
}

func (s *session) dispatch(request *wire.Request, reply *wire.Reply) error {
	switch op := request.GetOp().(type) {
	case *wire.Request_Ping:
		reply.Result = &wire.Reply_Pong{Pong: s.pong()}
	case *wire.Request_Renew:
		s.renew(op.Renew)
	case *wire.Request_Sync:
		return s.sync()
	case *wire.Request_Freeze:
		s.kernel.Frozen = true
	case *wire.Request_Start:
		return s.answerStart(op.Start.Unguarded(), reply)
	case *wire.Request_Read:
		j := s.job(op.Read.GetJob())
		if j == nil {
			return errUnknownJob
		}
		reply.Result = &wire.Reply_Output{Output: s.read(j, op.Read.GetOffset(), op.Read.GetBatch())}
	case *wire.Request_Write:
		j := s.job(op.Write.GetJob())
		if j == nil {
			return errUnknownJob
		}
		taken, err := j.feed(op.Write)
		reply.Result = &wire.Reply_Taken{Taken: taken}
		return err
	case *wire.Request_Control:
		return s.control(op.Control, reply)
	case *wire.Request_List:
		reply.Result = describe(s.kernel.Jobs...)
	case *wire.Request_Outbox:
		reply.Result = &wire.Reply_Queued{Queued: s.kernel.Desk.outbox(op.Outbox)}
	case *wire.Request_Attend:
		reply.Result = &wire.Reply_Asks{Asks: s.attend(op.Attend)}
	case *wire.Request_Exchange:
		s.await(func() bool { return !op.Exchange.GetWait() })
		reply.Result = &wire.Reply_Calls{Calls: &wire.VolumeCalls{}}
	case *wire.Request_SetClock, *wire.Request_Mounts, *wire.Request_FlushVolumes, *wire.Request_Reclaim:
	default:
		return fmt.Errorf("the stand-in agent does not know the request %T", op)
	}
	return nil
}

func (g *Guest) pong() *wire.Pong {
	busy := slices.ContainsFunc(g.kernel.Jobs, func(j *job) bool {
		return j.Exit == nil && j.isProgram() && j.Start.GetKeep() != wire.Keep_KEEP_SERVICE
	})
	return &wire.Pong{
		InterpreterPid: interpreterPid, NumpyVersion: "2.0.0", Busy: &busy, Detail: true,
		Usage: &wire.Usage{MemoryTotal: 512 << 20, MemoryUsed: 64 << 20, DiskTotal: 10 << 30, DiskUsed: 1 << 20},
	}
}

func (g *Guest) renew(request *wire.Renew) {
	k := &g.kernel
	if k.Entropy, k.Online = request.GetEntropy(), request.GetOnline(); request.GetHostname() != "" {
		k.Hostname, k.MachineID = request.GetHostname(), request.GetMachineId()
	}
	k.Desk.setAttended(request.GetAttended())
	for _, j := range k.Jobs {
		// Jobs in flight run on in a child, but their results go to the source's caller.
		if !request.GetKeepJobs() && !j.isKept() {
			if j.ID, j.InputClosed = 0, true; !j.isProgram() {
				g.finish(j, &wire.Exit{Code: 1})
			}
		}
	}
}

func (s *session) answerStart(request *wire.Start, reply *wire.Reply) error {
	j := s.job(request.GetJob())
	if j == nil && slices.Contains(s.kernel.Released, request.GetJob()) {
		return errUnknownJob
	} else if j == nil {
		j = s.start(request)
	}
	s.advance()
	switch {
	case j.isKept():
		reply.Result = describe(j)
	case request.GetConnect() != 0 || request.GetDial() != "":
		reply.Result = &wire.Reply_Output{Output: j.outputFrom(0)}
	case request.GetCommand().GetStdin() || request.GetFed():
		reply.Result = &wire.Reply_Output{Output: &wire.Output{}}
	default:
		reply.Result = &wire.Reply_Output{Output: s.read(j, 0, request.GetBatch())}
	}
	return nil
}

func (s *session) read(j *job, offset uint64, batch bool) *wire.Output {
	wanted := uint64(1)
	if batch {
		wanted = wire.MaxData
	}
	if !j.isKept() {
		j.dropBefore(offset)
	}
	s.await(func() bool { return j.Exit != nil || j.End >= offset+wanted })
	return j.outputFrom(offset)
}

func (g *Guest) control(request *wire.Control, reply *wire.Reply) error {
	j := g.job(request.GetJob())
	if j == nil || !j.isKept() {
		return errUnknownJob
	}
	switch action := request.GetAction().(type) {
	case *wire.Control_Resize:
		if j.Start.GetCommand().GetTerminal() == nil {
			return invalid("the process has no terminal")
		}
		j.Start.GetCommand().Terminal = action.Resize
	case *wire.Control_Signal:
		g.finish(j, &wire.Exit{Code: -action.Signal})
	case *wire.Control_Kill:
		g.finish(j, &wire.Exit{Code: killed})
	}
	described := describe(j)
	reply.Result, described.Processes.Processes[0].Note = described, j.Start.GetNote()
	return nil
}

func (g *Guest) release(id uint64) {
	released := append(g.kernel.Released, id)
	g.kernel.Released = released[max(0, len(released)-rememberedReleases):]
	if j := g.job(id); j != nil {
		g.finish(j, &wire.Exit{Code: killed})
		j.ID = 0
	}
}

func describe(jobs ...*job) *wire.Reply_Processes {
	list := &wire.Processes{}
	for _, j := range jobs {
		if command := j.Start.GetCommand(); j.isKept() && j.ID != 0 {
			list.Processes = append(list.Processes, &wire.Process{
				Job: j.ID, Pid: j.Pid, Args: command.GetArgs(), Keep: j.Start.GetKeep(), Terminal: command.GetTerminal() != nil,
				StartedUnixNanos: j.StartedUnixNanos, OutputOffset: j.End, InputOffset: j.Taken, Exit: j.Exit,
			})
		}
	}
	return &wire.Reply_Processes{Processes: list}
}
