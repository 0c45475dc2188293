package agent

import (
	"errors"
	"math/rand/v2"
	"sync"
	"time"

	"golang.org/x/sys/unix"

	"github.com/forkd/forkd/core/guest/wire"
)

// rememberedReleases is how many released jobs are remembered, so that a Start
// which was overtaken by its own release does not run.
const rememberedReleases = 256

var errUnknownJob = errors.New("no such job: the agent was killed and has restarted, or the job was released")

// server carries out the host's requests, whichever session they come on.
type server struct {
	incarnation uint64
	launcher    *launcher
	identity    *identity
	interpreter *interpreter

	mu       sync.Mutex
	jobs     map[uint64]*job
	released [rememberedReleases]uint64
	releases int
}

func newServer(launcher *launcher, identity *identity) *server {
	return &server{
		incarnation: rand.Uint64(),
		launcher:    launcher,
		identity:    identity,
		interpreter: newInterpreter(launcher),
		jobs:        map[uint64]*job{},
	}
}

func (s *server) handle(request *wire.Request) *wire.Reply {
	for _, id := range request.GetRelease() {
		s.release(id)
	}
	reply := &wire.Reply{Id: request.GetId()}
	if err := s.dispatch(request, reply); err != nil {
		reply.Error = err.Error()
	}
	return reply
}

func (s *server) dispatch(request *wire.Request, reply *wire.Reply) error {
	switch op := request.GetOp().(type) {
	case *wire.Request_Ping:
		reply.Result = &wire.Reply_Pong{Pong: s.interpreter.describe()}
	case *wire.Request_Renew:
		return s.renew(op.Renew)
	case *wire.Request_SetClock:
		return setClock(op.SetClock.GetUnixNanos())
	case *wire.Request_Sync:
		unix.Sync()
	case *wire.Request_Start:
		j, err := s.start(op.Start)
		if err != nil {
			return err
		}
		output := &wire.Output{}
		if !op.Start.GetCommand().GetStdin() {
			output = j.read(0, op.Start.GetBatch())
		}
		reply.Result = &wire.Reply_Output{Output: output}
	case *wire.Request_Read:
		j, err := s.job(op.Read.GetJob())
		if err != nil {
			return err
		}
		reply.Result = &wire.Reply_Output{Output: j.read(op.Read.GetOffset(), op.Read.GetBatch())}
	case *wire.Request_Write:
		j, err := s.job(op.Write.GetJob())
		if err != nil {
			return err
		}
		return j.input.write(op.Write)
	default:
		return errors.New("this snapshot's agent is too old for the request")
	}
	return nil
}

func (s *server) renew(request *wire.Renew) error {
	if err := s.identity.renew(request); err != nil {
		return err
	}
	if request.GetReseed() {
		s.interpreter.reseed()
	}
	if !request.GetKeepJobs() {
		// Jobs in flight run on in a child, but their results go to the source's caller.
		s.mu.Lock()
		defer s.mu.Unlock()
		for id, inherited := range s.jobs {
			inherited.abandon()
			inherited.input.close()
			delete(s.jobs, id)
		}
	}
	return nil
}

// start runs the work at most once, however often it is asked for.
func (s *server) start(request *wire.Start) (*job, error) {
	s.mu.Lock()
	defer s.mu.Unlock()
	if j := s.jobs[request.GetJob()]; j != nil {
		return j, nil
	}
	for _, id := range &s.released {
		if id == request.GetJob() {
			return nil, errUnknownJob
		}
	}
	j := newJob(time.Duration(request.GetTimeoutMillis()) * time.Millisecond)
	s.jobs[request.GetJob()] = j
	if command := request.GetCommand(); command == nil {
		go s.interpreter.eval(j, request.GetCode(), request.GetEnv())
	} else if stdin, err := commandInput(j, command); err != nil {
		j.fail(err)
	} else {
		go runCommand(s.launcher, j, command, request.GetEnv(), stdin)
	}
	return j, nil
}

func (s *server) job(id uint64) (*job, error) {
	s.mu.Lock()
	defer s.mu.Unlock()
	if j := s.jobs[id]; j != nil {
		return j, nil
	}
	return nil, errUnknownJob
}

func (s *server) release(id uint64) {
	s.mu.Lock()
	defer s.mu.Unlock()
	s.released[s.releases%rememberedReleases] = id
	s.releases++
	if j := s.jobs[id]; j != nil {
		delete(s.jobs, id)
		j.abandon()
		j.stop(false)
	}
}
