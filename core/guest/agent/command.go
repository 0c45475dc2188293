package agent

import (
	"errors"
	"fmt"
	"os"

	"github.com/forkd/forkd/core/guest/wire"
)

// commandStreams connects the job to a terminal or to pipes, and returns the command's ends.
func commandStreams(j *job, command *wire.Command) (*stdio, error) {
	if command.GetTerminal() != nil {
		return openTerminal(j, command.GetTerminal())
	}
	stdin, err := commandInput(j, command)
	if err != nil {
		return nil, err
	}
	return newStdio(stdin, func() *job { return j })
}

// commandInput gives the job a stdin pipe if it wants one, and returns the command's end.
func commandInput(j *job, command *wire.Command) (*os.File, error) {
	if !command.GetStdin() {
		return nil, nil
	}
	stdin, pipe, err := os.Pipe()
	if err == nil {
		j.input.pipe = pipe
	}
	return stdin, err
}

// runCommand finishes the job when the command's first process ends. What that
// left in the background runs on, unless the job was stopped.
func (s *server) runCommand(j *job, command *wire.Command, env []string, streams *stdio) {
	defer j.input.close()
	l, step := s.launcher, &buildStep{}
	started, err := s.launchCommand(command, env, streams, step)
	if err != nil {
		j.fail(errors.Join(err, step.end()))
		return
	}
	defer l.retire(started.group)
	j.mu.Lock()
	j.pid = started.pid
	j.mu.Unlock()
	j.markLaunched()
	l.commands.Store(started.group, j)
	defer l.commands.Delete(started.group)

	ended := make(chan int32, 1)
	go func() { ended <- started.wait() }()
	exit := &wire.Exit{}
	select {
	case exit.Code = <-ended:
	case <-j.stopped:
		started.group.kill()
		exit.Code, exit.TimedOut = <-ended, true
	}
	j.markEnding()
	if command.GetStep() != nil {
		started.group.kill()
		if err := step.end(); err != nil {
			exit.Code, exit.Failure = 1, err.Error()
		}
	}
	streams.flush()
	exit.OomKilled = started.group.oomKills() > 0
	if exit.Code != 0 && started.group.counter("pids.events", "max") > 0 {
		exit.Failure = fmt.Sprintf("the command reached its limit of %d processes and threads", l.tasksEach)
	}
	j.finish(exit)
}

func (s *server) launchCommand(command *wire.Command, env []string, streams *stdio, step *buildStep) (*process, error) {
	defer streams.closeProgramEnds()
	if len(command.GetArgs()) == 0 {
		return nil, errors.New("the command is empty")
	}
	p, err := s.programOf(command, env)
	if err != nil {
		return nil, err
	}
	p.files = streams.files
	p.account.own(streams.files[1:]...)
	if command.GetStdin() {
		p.account.own(streams.files[0])
	}
	if command.GetStep() != nil {
		if err := step.begin(command.GetStep()); err != nil {
			return nil, err
		}
	}
	return s.launcher.launch(p)
}

// programOf fills in what a command leaves to its user or its service.
func (s *server) programOf(command *wire.Command, env []string) (p program, err error) {
	within, err := s.services.find(command.GetService())
	if err != nil {
		return p, err
	}
	p = program{args: command.GetArgs(), dir: within.dirOr(command.GetDir()), terminal: command.GetTerminal() != nil, container: within}
	err = within.enter(func() (err error) {
		p.account, err = findAccount(within.userOr(command.GetUser()))
		return err
	})
	switch {
	case command.GetStep() != nil:
		p.env = withDefaults(env, "HOME="+p.account.home)
	case within != nil:
		p.env = p.account.environment(withDefaults(env, within.env...))
	default:
		p.env = withDefaults(p.account.environment(env), "HOSTNAME="+s.identity.name())
	}
	return p, err
}
