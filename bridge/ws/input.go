package ws

import (
	"context"
	"sync"

	"golang.org/x/sync/semaphore"

	"github.com/forkd/forkd/bridge/api"
	"github.com/forkd/forkd/core/guest"
	"github.com/forkd/forkd/core/guest/wire"
)

// closeCost makes ends of input count against the window, since a terminal takes any number.
const closeCost = 64

// inputQueue holds input for a process that is slow to take it, so that the messages behind it are still read.
type inputQueue struct {
	capacity *semaphore.Weighted
	arrived  chan struct{}

	mu      sync.Mutex
	pending []guest.Input
	// offset is that of the next byte to be taken, or nil to append.
	offset *uint64
}

func newInputQueue(offset *uint64) *inputQueue {
	return &inputQueue{capacity: semaphore.NewWeighted(api.InputWindowBytes + closeCost), arrived: make(chan struct{}, 1), offset: offset}
}

func cost(input guest.Input) int64 {
	if input.Close {
		return int64(len(input.Data)) + closeCost
	}
	return int64(len(input.Data))
}

func (q *inputQueue) put(ctx context.Context, data []byte, end bool) error {
	for len(data) > 0 || end {
		piece := guest.Input{Data: data[:min(len(data), wire.MaxData)], Close: end}
		if err := q.capacity.Acquire(ctx, cost(piece)); err != nil {
			return err
		}
		q.add(piece)
		data, end = data[len(piece.Data):], false
	}
	return nil
}

// offer drops data that does not fit: a program that asks its terminal and never reads must not stop its own output.
func (q *inputQueue) offer(data []byte) {
	if q.capacity.TryAcquire(int64(len(data))) {
		q.add(guest.Input{Data: data})
	}
}

// add joins small pieces, which would each cost a round trip to the guest.
func (q *inputQueue) add(piece guest.Input) {
	q.mu.Lock()
	defer q.mu.Unlock()
	if last := len(q.pending) - 1; last >= 0 && !q.pending[last].Close && len(q.pending[last].Data)+len(piece.Data) <= wire.MaxData {
		q.pending[last].Data, q.pending[last].Close = append(q.pending[last].Data, piece.Data...), piece.Close
	} else {
		q.pending = append(q.pending, piece)
	}
	notify(q.arrived)
}

// take waits for the next piece. Call done once the process has it.
func (q *inputQueue) take(ctx context.Context) (guest.Input, error) {
	for {
		if input, found := q.pop(); found {
			return input, nil
		}
		select {
		case <-q.arrived:
		case <-ctx.Done():
			return guest.Input{}, context.Cause(ctx)
		}
	}
}

func (q *inputQueue) pop() (input guest.Input, found bool) {
	q.mu.Lock()
	defer q.mu.Unlock()
	if len(q.pending) == 0 {
		return input, false
	}
	input, q.pending[0], q.pending = q.pending[0], guest.Input{}, q.pending[1:]
	if q.offset != nil {
		input.Offset, q.offset = q.offset, new(*q.offset+uint64(len(input.Data)))
	}
	return input, true
}

func (q *inputQueue) done(input guest.Input) { q.capacity.Release(cost(input)) }
