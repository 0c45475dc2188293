package build

import (
	"cmp"
	"context"
	"time"

	"github.com/forkd/forkd/core/errdefs"
	"github.com/forkd/forkd/core/guest"
	"github.com/forkd/forkd/core/guest/wire"
)

const (
	defaultReadyTimeout = 5 * time.Minute
	readyInterval       = 250 * time.Millisecond
	// startGrace is how long a server that has no ready check is watched.
	startGrace = 2 * time.Second
)

// serve starts the server and waits until it is ready, or has failed.
func (j *job) serve(ctx context.Context, g *guest.Client) error {
	if j.Start == "" {
		return j.awaitReady(ctx, g)
	}
	j.log.line("start " + abridge(j.Start))
	process, err := g.StartProcess(ctx, guest.Process{Command: j.command(guest.Shell(j.Start), 0), Service: true})
	if err != nil {
		return err
	}
	ctx, stop := context.WithCancelCause(ctx)
	watched := make(chan struct{})
	defer func() { stop(nil); <-watched }()
	go func() {
		defer close(watched)
		// One that ends well has left a daemon behind.
		if err := j.watchServer(ctx, g, process.GetJob()); err != nil {
			stop(err)
		}
	}()
	if j.Ready == "" {
		return sleep(ctx, startGrace)
	}
	err = j.awaitReady(ctx, g)
	return cmp.Or(context.Cause(ctx), err)
}

func (j *job) watchServer(ctx context.Context, g *guest.Client, id uint64) error {
	output := j.newOutput()
	var reader *guest.Reader
	reader = guest.NewReader(0, func(offset uint64, chunk *wire.Chunk) error {
		output.write(chunk.GetStream(), chunk.GetData())
		reader.Acknowledge(offset + uint64(len(chunk.GetData())))
		return nil
	})
	exit, err := g.Follow(ctx, id, reader)
	return output.verdict("the server in start", exit, err)
}

func (j *job) awaitReady(ctx context.Context, g *guest.Client) error {
	if j.Ready == "" {
		return nil
	}
	j.log.line("ready " + abridge(j.Ready))
	limit := cmp.Or(j.ReadyTimeout, defaultReadyTimeout)
	var last []byte
	for deadline := time.Now().Add(limit); time.Now().Before(deadline); {
		var try output
		exit, err := g.Run(ctx, j.command(guest.Shell(j.Ready), max(time.Until(deadline), time.Millisecond)), try.sink())
		switch {
		case exit.GetTimedOut():
		case err != nil, exit.GetCode() == 0, exit.GetFailure() != "": // the last could not be started, so another try is useless
			return try.verdict("ready", exit, err)
		}
		if len(try.tail) > 0 {
			last = try.tail
		}
		if err := sleep(ctx, readyInterval); err != nil {
			return err
		}
	}
	return errdefs.Invalid.Errorf("ready has not succeeded after %s (ready_timeout_secs):\n%s", limit, last)
}

func sleep(ctx context.Context, duration time.Duration) error {
	select {
	case <-time.After(duration):
		return nil
	case <-ctx.Done():
		return context.Cause(ctx)
	}
}
