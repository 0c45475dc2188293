package guest

import (
	"context"
	"sync/atomic"
	"time"

	"github.com/forkd/forkd/core/guest/wire"
)

// heartbeat is well within the agent's patience with a reader.
const heartbeat = 10 * time.Second

// Reader is one reader of a process's output.
type Reader struct {
	offset uint64
	write  func(offset uint64, chunk *wire.Chunk) error

	acknowledged atomic.Uint64
	// nudge tells of an acknowledgement that the process may be waiting for.
	nudge chan struct{}
}

// NewReader reads from offset on. If output is gone, write is given a later
// offset than it expects, and a nil chunk if there is nothing after the gap.
func NewReader(offset uint64, write func(offset uint64, chunk *wire.Chunk) error) *Reader {
	r := &Reader{offset: offset, write: write, nudge: make(chan struct{}, 1)}
	r.acknowledged.Store(offset)
	return r
}

// Acknowledge lets the process run ahead of offset. Only one goroutine may call it.
func (r *Reader) Acknowledge(offset uint64) {
	r.acknowledged.Store(max(offset, r.acknowledged.Load()))
}

// Prompt is for after an Acknowledge that did not come from within write.
func (r *Reader) Prompt() {
	select {
	case r.nudge <- struct{}{}:
	default:
	}
}

// Follow gives the reader a process's output, and returns its end.
func (c jobs) Follow(ctx context.Context, job uint64, r *Reader) (*wire.Exit, error) {
	ctx, cancel := context.WithCancel(ctx)
	defer cancel()
	var reported atomic.Uint64
	go c.keepPace(ctx, job, r, &reported)
	for {
		reported.Store(r.acknowledged.Load())
		read := &wire.Read{Job: job, Offset: r.offset, Acknowledged: reported.Load()}
		reply, err := c.call(ctx, &wire.Request{Op: &wire.Request_Read{Read: read}})
		if err != nil {
			return nil, processError(err)
		}
		if err := r.deliver(reply.GetOutput()); err != nil {
			return nil, err
		}
		if exit := reply.GetOutput().GetExit(); exit != nil {
			return exit, nil
		}
	}
}

func (r *Reader) deliver(output *wire.Output) error {
	if output == nil || output.GetOffset() < r.offset {
		return errLostOutput(r.offset)
	}
	if output.GetOffset() > r.offset && len(output.GetChunks()) == 0 {
		r.offset = output.GetOffset()
		return r.write(r.offset, nil)
	}
	r.offset = output.GetOffset()
	for _, chunk := range output.GetChunks() {
		if err := r.write(r.offset, chunk); err != nil {
			return err
		}
		r.offset += uint64(len(chunk.GetData()))
	}
	return nil
}

// keepPace speaks for a reader that is not asking for more: one that is slow, or whose read waits for the process.
func (c jobs) keepPace(ctx context.Context, job uint64, r *Reader, reported *atomic.Uint64) {
	for ticks := time.Tick(heartbeat); ; {
		select {
		case <-ctx.Done():
			return
		case <-ticks:
		case <-r.nudge:
			if r.acknowledged.Load() < reported.Load()+wire.MaxData {
				continue
			}
		}
		offset := r.acknowledged.Load()
		reported.Store(offset)
		// A failure reaches the reader through its own call.
		_, _ = c.Control(ctx, &wire.Control{Job: job, Action: &wire.Control_Acknowledged{Acknowledged: offset}})
	}
}
