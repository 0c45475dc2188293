package agent

import (
	"errors"
	"fmt"
	"io"
	"sync"
	"sync/atomic"

	"github.com/forkd/forkd/core/guest/wire"
)

const endOfInputKey = 4 // Ctrl-D

var errCutOff = errors.New("the input was cut off")

// input is a job's stdin. A repeated request adds nothing.
type input struct {
	// pipe is nil if the job takes no input.
	pipe io.WriteCloser
	// typed says that pipe is a terminal, whose input ends with a key and can go on after that.
	typed  bool
	offset atomic.Uint64

	mu       sync.Mutex
	appended recent
}

// open returns the input, for work that the agent does itself.
func (in *input) open() io.ReadCloser {
	pipe := newHandoff()
	in.pipe = pipe
	return pipe
}

func (in *input) write(request *wire.Write) (*wire.Taken, error) {
	in.mu.Lock()
	defer in.mu.Unlock()
	data, closed := request.GetData(), in.pipe == nil
	switch id, offset := request.GetId(), in.offset.Load(); {
	case closed || in.appended.has(id):
		return &wire.Taken{Offset: offset, Closed: closed}, nil
	case id != 0:
		in.appended.add(id)
	case request.GetOffset() > offset:
		return nil, invalid(fmt.Sprintf("input at offset %d would leave a gap: %d bytes were taken", request.GetOffset(), offset))
	default:
		data = data[min(offset-request.GetOffset(), uint64(len(data))):]
	}
	if len(data) > 0 {
		n, err := in.pipe.Write(data)
		in.offset.Add(uint64(n))
		closed = err != nil
	}
	if request.GetClose() && in.typed {
		_, _ = in.pipe.Write([]byte{endOfInputKey})
	} else if request.GetClose() {
		in.close()
		closed = true
	}
	return &wire.Taken{Offset: in.offset.Load(), Closed: closed}, nil
}

// close also ends a write that is waiting.
func (in *input) close() {
	if in.pipe != nil {
		in.pipe.Close()
	}
}

// cutOff is close for input that is not whole. A command cannot be told the difference.
func (in *input) cutOff() {
	if pipe, ours := in.pipe.(*handoff); ours {
		pipe.end(errCutOff)
	}
	in.close()
}
