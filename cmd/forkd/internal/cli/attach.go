package cli

import (
	"context"
	"errors"
	"fmt"
	"os"
	"os/signal"
	"syscall"
	"time"

	"golang.org/x/term"

	"github.com/forkd/forkd/bridge/api"
	"github.com/forkd/forkd/bridge/client"
)

const (
	// stopTimeout is how long an interrupted forkd tries to end the guest's command.
	stopTimeout = 30 * time.Second
	// resizeInterval stands in for a signal that Windows lacks.
	resizeInterval = 200 * time.Millisecond
	// A shell adds signalStatus to the number of the signal that ended a command.
	signalStatus   = 128
	exitBrokenPipe = signalStatus + 13
)

// attach joins a process to forkd's own streams until it ends.
func attach(ctx context.Context, process *client.Process, stdin bool) (api.ProcessExit, error) {
	ctx, cancel := context.WithCancelCause(ctx)
	defer cancel(nil)
	signal.Ignore(syscall.SIGPIPE) // as with `| head`, which must not skip the clean-up
	if process.PTY && stdin {
		if saved, err := term.MakeRaw(int(os.Stdin.Fd())); err == nil {
			defer func() { _ = term.Restore(int(os.Stdin.Fd()), saved) }()
		}
		defer obeyEscapes()()
		go followWindow(ctx, process)
	}
	if stdin {
		go func() {
			if err := process.Feed(ctx, os.Stdin); err != nil {
				cancel(fmt.Errorf("passing on standard input: %w", err))
			}
		}()
	}
	var lost uint64
	exit, err := process.Follow(ctx, 0, func(output client.Output) (err error) {
		switch lost += output.Lost; output.Stream {
		case api.StreamStdout, api.StreamResult:
			_, err = os.Stdout.Write(output.Data)
		case api.StreamStderr, api.StreamTraceback:
			_, err = os.Stderr.Write(output.Data)
		}
		return err
	})
	if lost > 0 {
		note(fmt.Sprintf("%d bytes of the output were gone before they could be read", lost))
	}
	if errors.Is(err, syscall.EPIPE) {
		err = exitError{status: exitBrokenPipe}
	}
	return exit, err
}

func windowSize() api.Window {
	for _, file := range []*os.File{os.Stdout, os.Stdin} {
		if cols, rows, err := term.GetSize(int(file.Fd())); err == nil && cols > 0 && rows > 0 {
			return api.Window{Cols: cols, Rows: rows}
		}
	}
	return api.Window{Cols: 80, Rows: 24}
}

func followWindow(ctx context.Context, process *client.Process) {
	for sent := (api.Window{}); ctx.Err() == nil; time.Sleep(resizeInterval) {
		if size := windowSize(); size != sent && process.Resize(ctx, size) == nil {
			sent = size
		}
	}
}

func passOnExit(exit api.ProcessExit) error {
	if exit.Error != nil {
		note(plainText(*exit.Error, "\n"))
	}
	return passOn(api.Ending{ExitCode: exit.ExitCode, OOMKilled: exit.OOMKilled})
}

// passOn ends forkd as a shell would have seen the command end.
func passOn(ending api.Ending) error {
	if ending.Truncated {
		note("the output was cut at the daemon's limit (limits.output_bytes)")
	}
	if ending.OOMKilled {
		note("a process was killed for lack of memory")
	}
	switch {
	case ending.ExitCode < 0:
		return exitError{status: signalStatus - ending.ExitCode}
	case ending.ExitCode > 0:
		return exitError{status: ending.ExitCode}
	}
	return nil
}
