package recipe

import (
	"cmp"
	"context"
	"regexp"
	"strings"
	"sync"
	"time"

	"github.com/forkd/forkd/core/base/ctxutil"
	"github.com/forkd/forkd/core/errdefs"
	"github.com/forkd/forkd/core/guest"
	"github.com/forkd/forkd/core/guest/wire"
)

const (
	defaultReadyTimeout = 5 * time.Minute
	orphanReadyTimeout  = 15 * time.Second
	readyInterval       = 250 * time.Millisecond
	// startGrace is how long a server that has no ready check is watched.
	startGrace = 2 * time.Second
)

// serve starts the server and waits until it is ready, or has failed.
func (r Runner) serve(ctx context.Context, stage Stage) error {
	if stage.start() == nil {
		return r.awaitReady(ctx, stage)
	}
	title := cmp.Or(stage.Start, strings.Join(stage.StartArgs, " "))
	if r.announce("start", title); initProgram.MatchString(title) {
		return r.startSystemd(ctx, stage)
	}
	process, err := r.Guest.StartProcess(ctx, guest.Process{Command: stage.Command(stage.start(), 0), Service: true})
	if err != nil {
		return err
	}
	ctx, stop := context.WithCancelCause(ctx)
	var watcher sync.WaitGroup
	defer watcher.Wait()
	defer stop(nil)
	watcher.Go(func() {
		// One that ends well has left a daemon behind.
		if err := r.watchServer(ctx, process.GetJob()); err != nil {
			stop(err)
		}
	})
	if stage.ready() == nil {
		return ctxutil.Sleep(ctx, startGrace)
	}
	err = r.awaitReady(ctx, stage)
	return cmp.Or(context.Cause(ctx), err)
}

// initProgram matches the ways in which images start systemd, which must be PID 1 and so cannot be a command.
var initProgram = regexp.MustCompile(`^\s*(exec |/bin/sh -c )?(/usr)?(/sbin/init|/lib/systemd/systemd|/bin/systemd)(\s+--[\w=-]+)*\s*$`)

func (r Runner) startSystemd(ctx context.Context, stage Stage) error {
	output := &Output{Log: r.Log}
	exit, err := r.Guest.Run(ctx, guest.Command{Args: []string{wire.CommandPath, "systemd"}, Timeout: StepTimeout}, output.Sink())
	if err := output.Verdict("systemd", exit, err); err != nil {
		return err
	}
	return r.awaitReady(ctx, stage)
}

func (r Runner) watchServer(ctx context.Context, id uint64) error {
	output := &Output{Log: r.Log}
	var reader *guest.Reader
	reader = guest.NewReader(0, func(offset uint64, chunk *wire.Chunk) error {
		output.write(chunk.GetStream(), chunk.GetData())
		reader.Acknowledge(offset + uint64(len(chunk.GetData())))
		return nil
	})
	exit, err := r.Guest.Follow(ctx, id, reader)
	return output.Verdict("the server in start", exit, err)
}

func (r Runner) awaitReady(ctx context.Context, stage Stage) error {
	if stage.ready() == nil {
		return nil
	}
	r.announce("ready", cmp.Or(stage.Ready, strings.Join(stage.ReadyArgs, " ")))
	limit := cmp.Or(stage.ReadyTimeout, defaultReadyTimeout)
	var last []byte
	for deadline := time.Now().Add(limit); time.Now().Before(deadline); {
		var try Output
		exit, err := r.Guest.Run(ctx, stage.Command(stage.ready(), max(time.Until(deadline), time.Millisecond)), try.Sink())
		switch {
		case exit.GetTimedOut():
		case err != nil, exit.GetCode() == 0, exit.GetFailure() != "": // the last could not be started, so another try is useless
			return try.Verdict("ready", exit, err)
		}
		if len(try.tail) > 0 {
			last = try.tail
		}
		if err := ctxutil.Sleep(ctx, readyInterval); err != nil {
			return err
		}
	}
	return errdefs.Invalid.Errorf("ready has not succeeded after %s (ready_timeout_secs):\n%s", limit, last)
}
