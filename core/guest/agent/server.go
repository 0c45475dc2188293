package agent

import (
	"errors"
	"log"
	"math/rand/v2"
	"slices"
	"sync"
	"sync/atomic"
	"time"

	"golang.org/x/sys/unix"

	"github.com/forkd/forkd/core/guest/agent/inside"
	"github.com/forkd/forkd/core/guest/agent/renewal"
	"github.com/forkd/forkd/core/guest/wire"
)

// rememberedReleases is how many released jobs are remembered, so that a Start
// which was overtaken by its own release does not run.
const rememberedReleases = 256

// recent is the last ids that were added.
type recent []uint64

func (r recent) has(id uint64) bool { return slices.Contains(r, id) }

func (r *recent) add(id uint64) { *r = append((*r)[max(0, len(*r)-rememberedReleases+1):], id) }

var errUnknownJob = errors.New("no such job: the agent was killed and has restarted, or the job was released")

var errTooOld = errors.New("this snapshot's agent is too old for the request")

// invalid is an error that is the caller's mistake.
type invalid string

func (e invalid) Error() string { return string(e) }

// server carries out the host's requests, whichever session they come on.
type server struct {
	incarnation uint64
	launcher    *launcher
	identity    *identity
	interpreter *interpreter
	running     *renewal.Processes
	connections *renewal.Connections
	services    services
	sessions    sessions
	volumes     volumes
	desk        *inside.Desk
	// plain spares the children of a template some checks. See isPlain.
	plain atomic.Bool

	mu       sync.Mutex
	jobs     map[uint64]*job
	released recent
	controls recent
}

func newServer(launcher *launcher, identity *identity) *server {
	s := &server{
		incarnation: rand.Uint64(),
		launcher:    launcher,
		identity:    identity,
		interpreter: &interpreter{launcher: launcher, slot: make(chan struct{}, 1)},
		running:     workloadProcesses(),
		jobs:        map[uint64]*job{},
	}
	s.desk = inside.NewDesk(s.endOfWork)
	return s
}

func (s *server) handle(request *wire.Request) *wire.Reply {
	for _, id := range request.GetRelease() {
		s.release(id)
	}
	reply := &wire.Reply{Id: request.GetId()}
	if err := s.dispatch(request, reply); err != nil {
		reply.Error = err.Error()
		if errors.Is(err, errUnknownJob) {
			reply.Refusal = wire.Refusal_REFUSAL_UNKNOWN_JOB
		} else if errors.As(err, new(invalid)) {
			reply.Refusal = wire.Refusal_REFUSAL_INVALID
		}
	}
	s.inspectAfter(request, reply)
	return reply
}

func (s *server) dispatch(request *wire.Request, reply *wire.Reply) error {
	switch op := request.GetOp().(type) {
	case *wire.Request_Ping:
		pong := s.interpreter.describe()
		pong.Detail = true
		if reply.Result = (&wire.Reply_Pong{Pong: pong}); op.Ping.GetBusy() {
			pong.Busy = new(s.isBusy(pong))
		}
		if op.Ping.GetLayout() {
			pong.Layout = memoryLayout()
		}
		var err error
		if op.Ping.GetUsage() {
			pong.Usage, err = measureUsage()
		}
		return err
	case *wire.Request_Renew:
		return s.renew(op.Renew)
	case *wire.Request_SetClock:
		return setClock(op.SetClock.GetUnixNanos())
	case *wire.Request_Sync:
		if err := s.identity.saveEdits(); err != nil {
			log.Printf("saving the edits of /etc/hosts and /etc/resolv.conf: %v", err) // the other files matter more
		}
		if unix.Sync(); request.GetSync().GetDropCache() {
			_ = writeSetting("/proc/sys/vm", "drop_caches", 1) // or they take memory, and no more
		}
	case *wire.Request_Start:
		j, err := s.start(op.Start.Unguarded())
		if err != nil {
			return err
		}
		answerStart(j, op.Start, reply)
	case *wire.Request_Read:
		j, err := s.job(op.Read.GetJob())
		if err != nil {
			return err
		}
		if j.kept != nil {
			reply.Result = &wire.Reply_Output{Output: j.follow(op.Read.GetOffset(), op.Read.GetAcknowledged())}
		} else {
			reply.Result = &wire.Reply_Output{Output: j.read(op.Read.GetOffset(), op.Read.GetBatch())}
		}
	case *wire.Request_Write:
		j, err := s.job(op.Write.GetJob())
		if err != nil {
			return err
		}
		taken, err := j.input.write(op.Write)
		reply.Result = &wire.Reply_Taken{Taken: taken}
		return err
	case *wire.Request_Control:
		j, err := s.control(op.Control)
		if err != nil {
			return err
		}
		described := describeAll(j)
		reply.Result, described.Processes.Processes[0].Note = described, j.kept.note
	case *wire.Request_List:
		reply.Result = describeAll(s.processes()...)
	case *wire.Request_Mounts:
		s.launcher.indirect.Store(true)
		return s.volumes.mount(op.Mounts)
	case *wire.Request_FlushVolumes:
		return s.volumes.flush()
	case *wire.Request_Exchange:
		calls, err := s.volumes.exchange(op.Exchange)
		reply.Result = &wire.Reply_Calls{Calls: calls}
		return err
	case *wire.Request_Freeze:
		return s.freeze()
	case *wire.Request_FreeBlocks:
		free, err := freeBlocks(wire.DiskDir, op.FreeBlocks)
		reply.Result = &wire.Reply_Ranges{Ranges: free}
		return err
	case *wire.Request_Reclaim:
		return reclaim(op.Reclaim)
	case *wire.Request_Outbox:
		reply.Result = &wire.Reply_Queued{Queued: s.desk.Outbox(op.Outbox)}
	case *wire.Request_Attend:
		reply.Result = &wire.Reply_Asks{Asks: s.desk.ServeAsks(op.Attend)}
	default:
		return errTooOld
	}
	return nil
}

func answerStart(j *job, request *wire.Start, reply *wire.Reply) {
	output := &wire.Output{}
	switch {
	case j.kept != nil:
		<-j.launched
		reply.Result = describeAll(j)
		return
	case request.GetConnect() != 0 || request.GetDial() != "":
		<-j.launched
		j.mu.Lock()
		defer j.mu.Unlock()
		output = j.outputFrom(0)
	case !request.GetCommand().GetStdin() && !request.GetFed():
		output = j.read(0, request.GetBatch())
	}
	reply.Result = &wire.Reply_Output{Output: output}
}

func (s *server) renew(request *wire.Renew) error {
	plain := s.plain.Swap(false)
	if err := s.identity.renew(request, plain); err != nil {
		return err
	}
	if !request.GetHasVolumes() && s.volumes.drop() {
		s.launcher.indirect.Store(false)
	}
	s.desk.SetServed(request.GetAttended())
	s.renewProcesses(request)
	s.plain.Store(request.GetHostname() == bootHostname && s.isPlain())
	if !request.GetKeepJobs() {
		// Jobs in flight run on in a child, but their results go to the source's caller.
		s.mu.Lock()
		defer s.mu.Unlock()
		for id, inherited := range s.jobs {
			if inherited.kept != nil {
				inherited.dropReaders()
				continue
			}
			inherited.abandon()
			inherited.input.cutOff()
			if inherited.transfer {
				inherited.stop(false)
			}
			delete(s.jobs, id)
		}
	}
	return nil
}

// start runs the work at most once, however often it is asked for.
func (s *server) start(request *wire.Start) (*job, error) {
	s.plain.Store(false)
	s.mu.Lock()
	defer s.mu.Unlock()
	if j := s.jobs[request.GetJob()]; j != nil {
		return j, nil
	}
	if s.released.has(request.GetJob()) {
		return nil, errUnknownJob
	}
	if request.GetKeep() != wire.Keep_KEEP_NONE {
		if err := s.evictEnded(); err != nil {
			return nil, err
		}
	}
	j := newJob(time.Duration(request.GetTimeoutMillis()) * time.Millisecond)
	j.kept = newKept(request)
	s.jobs[request.GetJob()] = j
	switch work := request.GetWork().(type) {
	case *wire.Start_Command:
		if work.Command.GetSession() != "" {
			j.markLaunched()
			go s.runInSession(j, work.Command, request.GetEnv())
		} else if streams, err := commandStreams(j, work.Command); err != nil {
			j.input.close()
			j.fail(err)
		} else {
			go s.runCommand(j, work.Command, request.GetEnv(), streams)
		}
	case *wire.Start_Code:
		j.markLaunched()
		go s.interpreter.eval(j, request)
	case *wire.Start_File:
		j.transfer = true
		go s.runFileJob(j, work.File, j.input.open())
	case *wire.Start_Connect, *wire.Start_Dial:
		j.transfer = true
		go runTunnel(j, request, j.input.open())
	default:
		j.fail(errTooOld)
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
	s.released.add(id)
	if j := s.jobs[id]; j != nil {
		delete(s.jobs, id)
		j.abandon()
		j.stop(false)
		if j.transfer {
			j.input.cutOff()
		}
	}
}
