package agent

import (
	"context"
	"errors"
	"io"
)

// handoff is io.Pipe with a WriteTo, which passes each write on without a copy. It has one writer at a time, and one reader.
type handoff struct {
	pieces chan []byte
	taken  chan int
	// closed has the reader's error as its cause.
	closed context.Context
	end    context.CancelCauseFunc
}

func newHandoff() *handoff {
	h := &handoff{pieces: make(chan []byte), taken: make(chan int)}
	h.closed, h.end = context.WithCancelCause(context.Background())
	return h
}

// Close is for either end.
func (h *handoff) Close() error {
	h.end(io.EOF)
	return nil
}

func (h *handoff) Write(data []byte) (written int, err error) {
	for written < len(data) {
		select {
		case h.pieces <- data[written:]:
			written += <-h.taken
		case <-h.closed.Done():
			return written, io.ErrClosedPipe
		}
	}
	return written, nil
}

func (h *handoff) next(use func([]byte) (int, error)) (int, error) {
	if h.closed.Err() != nil { // select would choose at random
		return 0, context.Cause(h.closed)
	}
	select {
	case piece := <-h.pieces:
		size, err := use(piece)
		h.taken <- size
		return size, err
	case <-h.closed.Done():
		return 0, context.Cause(h.closed)
	}
}

func (h *handoff) Read(buffer []byte) (int, error) {
	return h.next(func(piece []byte) (int, error) { return copy(buffer, piece), nil })
}

func (h *handoff) WriteTo(target io.Writer) (total int64, err error) {
	for err == nil {
		var size int
		size, err = h.next(target.Write)
		total += int64(size)
	}
	if errors.Is(err, io.EOF) {
		err = nil
	}
	return total, err
}
