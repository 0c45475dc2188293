package agent

import (
	"fmt"
	"sync"

	"github.com/forkd/forkd/core/guest/wire"
)

const maxSessions = 256

// sessions are the shells that keep their state from one command to the next.
type sessions struct {
	mu     sync.Mutex
	byName map[sessionName]*session
}

// sessionName is told apart by user and service, so that no command runs with another's rights.
type sessionName struct{ name, user, service string }

// session runs one command at a time, and starts a fresh shell when it has none.
type session struct {
	// slot is held by the job that runs. Go's channels serve waiters in order.
	slot chan struct{}
	// The sessions' mu guards the rest. jobs counts those that run or wait.
	jobs  int
	shell *shell
}

// join finds or makes a session, and counts the caller among its jobs.
func (all *sessions) join(name sessionName) (*session, error) {
	all.mu.Lock()
	defer all.mu.Unlock()
	if all.byName[name] == nil {
		for other, each := range all.byName {
			if each.jobs == 0 && (each.shell == nil || each.shell.retireIfEnded()) {
				delete(all.byName, other)
			}
		}
		if len(all.byName) >= maxSessions {
			return nil, fmt.Errorf("the guest has its limit of %d shell sessions: run `exit` in those that are done", maxSessions)
		} else if all.byName == nil {
			all.byName = map[sessionName]*session{}
		}
		all.byName[name] = &session{slot: make(chan struct{}, 1)}
	}
	all.byName[name].jobs++
	return all.byName[name], nil
}

func (all *sessions) locked(change func()) {
	all.mu.Lock()
	defer all.mu.Unlock()
	change()
}

// resting counts the shells that wait for a command, among those that the launcher counts as populated.
func (all *sessions) resting() (count int) {
	all.mu.Lock()
	defer all.mu.Unlock()
	for _, each := range all.byName {
		if each.jobs == 0 && each.shell != nil && !isClosed(each.shell.ended) && each.shell.container == nil {
			count++
		}
	}
	return count
}

func (s *server) runInSession(j *job, command *wire.Command, env []string) {
	exit, err := s.takeTurn(j, command, env)
	if err != nil {
		j.fail(err)
	} else {
		j.finish(exit)
	}
}

func (s *server) takeTurn(j *job, command *wire.Command, env []string) (*wire.Exit, error) {
	p, err := s.programOf(command, env)
	if err != nil {
		return nil, err
	} else if len(p.args) != 1 {
		return nil, invalid("a session takes one command line")
	}
	session, err := s.sessions.join(sessionName{command.GetSession(), command.GetUser(), command.GetService()})
	if err != nil {
		return nil, err
	}
	defer s.sessions.locked(func() { session.jobs-- })
	select {
	case session.slot <- struct{}{}:
		defer func() { <-session.slot }()
	case <-j.stopped:
		return &wire.Exit{Code: 1, TimedOut: true, Failure: "the session was still busy with an earlier command"}, nil
	}
	sh := session.shell
	if sh != nil && sh.retireIfEnded() {
		j.write(wire.Stream_STREAM_STDERR, []byte("forkd: the session's shell was killed; this is a fresh one\n"))
		sh = nil
	}
	if sh == nil {
		if sh, err = startShell(s.launcher, p); err != nil {
			return nil, err
		}
	}
	exit, err := sh.run(j, p.args[0], p.env)
	if sh.retireIfEnded() {
		sh = nil
	}
	s.sessions.locked(func() { session.shell = sh })
	return exit, err
}
