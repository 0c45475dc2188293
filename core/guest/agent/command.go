package agent

import (
	"errors"
	"fmt"
	"os"

	"github.com/forkd/forkd/core/guest/wire"
)

// commandInput gives the job a stdin pipe if it wants one, and returns the command's end.
func commandInput(j *job, command *wire.Command) (stdin *os.File, err error) {
	if command.GetStdin() {
		stdin, j.input.pipe, err = os.Pipe()
	}
	return stdin, err
}

// runCommand finishes the job when the command's first process ends. What that
// left in the background runs on, unless the job was stopped.
func runCommand(l *launcher, j *job, command *wire.Command, env []string, stdin *os.File) {
	defer j.input.close()
	streams, err := newStdio(stdin, j.write)
	if err != nil {
		j.fail(err)
		return
	}
	started, err := launchCommand(l, command, env, streams)
	if err != nil {
		j.fail(err)
		return
	}
	defer l.retire(started.group)

	ended := make(chan int32, 1)
	go func() { ended <- started.wait() }()
	exit := &wire.Exit{}
	select {
	case exit.Code = <-ended:
	case <-j.stopped:
		started.group.kill()
		exit.Code, exit.TimedOut = <-ended, true
	}
	streams.flush()
	exit.OomKilled = started.group.oomKills() > 0
	if exit.Code != 0 && started.group.counter("pids.events", "max") > 0 {
		exit.Failure = fmt.Sprintf("the command reached its limit of %d processes and threads", l.tasksEach)
	}
	j.finish(exit)
}

func launchCommand(l *launcher, command *wire.Command, env []string, streams *stdio) (*process, error) {
	defer streams.closeProgramEnds()
	if len(command.GetArgs()) == 0 {
		return nil, errors.New("the command is empty")
	}
	who, err := findAccount(command.GetUser())
	if err != nil {
		return nil, err
	}
	who.own(streams.files[1:]...)
	if command.GetStdin() {
		who.own(streams.files[0])
	}
	return l.launch(program{args: command.GetArgs(), env: env, dir: command.GetDir(), account: who, files: streams.files})
}
