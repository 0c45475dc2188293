package wsconn

import (
	"errors"
	"io"
	"slices"
)

// PieceBytes is the most data in a message that we send. It is within the lowest limit that a daemon can have.
const PieceBytes = 32 << 10

// Pipe is a TCP connection carried in binary messages, of which an empty one ends a direction.
type Pipe struct {
	*Conn
	message io.Reader
	// empty says that the message has given nothing so far.
	empty, ended bool
}

func (p *Pipe) Read(buffer []byte) (n int, err error) {
	for n == 0 && !p.ended {
		if p.message == nil {
			if _, p.message, err = p.NextReader(); err != nil {
				return 0, err
			}
			p.empty = true
		}
		n, err = p.message.Read(buffer)
		if p.empty = p.empty && n == 0; errors.Is(err, io.EOF) {
			p.message, p.ended = nil, p.empty
		} else if err != nil {
			return n, err
		}
	}
	if p.ended {
		return 0, io.EOF
	}
	return n, nil
}

func (p *Pipe) Write(data []byte) (n int, err error) {
	for piece := range slices.Chunk(data, PieceBytes) {
		if err := p.SendBinary(piece); err != nil {
			return n, err
		}
		n += len(piece)
	}
	return n, nil
}

// CloseWrite ends this direction.
func (p *Pipe) CloseWrite() error { return p.SendBinary() }
