package agent

import (
	"fmt"
	"sync/atomic"
	"time"

	"golang.org/x/sys/unix"

	"github.com/forkd/forkd/core/guest/wire"
)

// interruptGrace is how long code has to heed each way of stopping it.
const interruptGrace = 2 * time.Second

// interpreter runs code in the warm Python process, one job at a time, and
// starts a fresh process when there is none.
type interpreter struct {
	launcher *launcher
	// slot is held by the job that runs. Go's channels serve waiters in order.
	slot   chan struct{}
	python atomic.Pointer[python]
}

func (in *interpreter) describe() *wire.Pong {
	if p := in.python.Load(); p != nil && p.isReady() {
		return &wire.Pong{InterpreterPid: int32(p.pid), NumpyVersion: p.numpyVersion}
	}
	return &wire.Pong{}
}

// renew never waits. No later code can run before it has taken effect.
func (in *interpreter) renew(kind renewalKind) {
	if p := in.python.Load(); p != nil {
		p.renew(kind)
	}
}

func (in *interpreter) eval(j *job, request *wire.Start) {
	select {
	case in.slot <- struct{}{}:
		defer func() { <-in.slot }()
	case <-j.stopped:
		j.finish(&wire.Exit{Code: 1, TimedOut: true, Failure: "TimeoutError: the interpreter was still busy with earlier code"})
		return
	}
	p, err := in.ensure(j, request)
	if err != nil {
		j.fail(err)
		return
	}
	select {
	case <-p.ready:
	case <-p.ended:
	case <-j.stopped:
		j.finish(&wire.Exit{Code: 1, TimedOut: true, Failure: "TimeoutError: the interpreter was still starting"})
		return
	}
	p.job.Store(j)
	p.follow(request)
	if request.GetAsValue() {
		p.send(messageValue, request.GetCode())
	} else {
		p.send(messageCode, request.GetCode())
	}
	exit := in.await(j, p)
	j.markEnding()
	p.streams.flush()
	p.job.Store(nil)
	j.finish(exit)
}

// ensure returns a running interpreter of the job's user. If that takes a fresh one, the job is told.
func (in *interpreter) ensure(j *job, request *wire.Start) (*python, error) {
	if p := in.python.Load(); p != nil {
		cause := "the interpreter ran as another user"
		switch {
		case isClosed(p.ended):
			cause = p.causeOfDeath()
		case !p.runsAs(request.GetUser()):
			_ = unix.Kill(p.pid, unix.SIGKILL)
		case p.isOtherProgram(request):
			cause = "PATH now leads to another python3"
			_ = unix.Kill(p.pid, unix.SIGKILL)
		default:
			return p, nil
		}
		j.write(wire.Stream_STREAM_STDERR, fmt.Appendf(nil, "forkd: %s; this is a fresh one, without the earlier variables\n", cause))
	}
	p, err := startPython(in.launcher, request, j)
	in.python.Store(p)
	if err != nil {
		return nil, fmt.Errorf("InterpreterError: eval needs Python in the image, and cannot start it: %w", err)
	}
	return p, nil
}

// await waits for the code's end. Once the job is stopped it gets firmer step by step.
func (in *interpreter) await(j *job, p *python) *wire.Exit {
	steps := []func(){
		func() { _ = unix.Tgkill(p.pid, p.pid, unix.SIGINT) },
		// As Ctrl-C does: os.system ignores the signal while its command runs.
		func() { _ = unix.Kill(-p.pid, unix.SIGINT) },
		p.group.kill,
	}
	stopped, taken := j.stopped, 0
	var next <-chan time.Time
	for {
		select {
		case outcome := <-p.outcomes:
			exit := &wire.Exit{HasResult: outcome == outcomeValue, TimedOut: taken > 0}
			if outcome == outcomeRaised {
				exit.Code = 1
			}
			return exit
		case <-p.ended:
			in.python.Store(nil)
			failure := "InterpreterError: " + p.causeOfDeath()
			if taken == len(steps) {
				failure = "TimeoutError: the code ignored the interrupt, so the interpreter was killed"
			}
			failure += "; its variables are lost, and the next call starts a fresh one"
			return &wire.Exit{Code: 1, TimedOut: taken > 0, OomKilled: p.oomKilled, Failure: failure}
		case <-stopped:
		case <-next:
		}
		steps[taken]()
		taken++
		if stopped, next = nil, nil; taken < len(steps) {
			next = time.After(interruptGrace)
		}
	}
}

func isClosed(c chan struct{}) bool {
	select {
	case <-c:
		return true
	default:
		return false
	}
}
