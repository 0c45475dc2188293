package inspect

import (
	"io"
	"sync/atomic"
)

// replies is what Upload learns from the other direction.
type replies struct {
	serverSpoke atomic.Bool
	// awaited takes the start of the server's next reply.
	awaited atomic.Pointer[reply]
	// unwatched is set once no more will be awaited.
	unwatched atomic.Bool
	ended     chan struct{}
}

// reply is filled to the capacity of start, and then full is closed.
type reply struct {
	start []byte
	full  chan struct{}
}

// Download copies what the server sends, unchanged.
func (c *Conn) Download(guest io.Writer, server io.Reader) error {
	defer close(c.ended)
	for buffer := make([]byte, 32<<10); !c.unwatched.Load(); {
		n, err := server.Read(buffer)
		if n > 0 {
			c.watch(buffer[:n])
			if _, err := guest.Write(buffer[:n]); err != nil {
				return err
			}
		}
		if err != nil {
			return ignoreEOF(err)
		}
	}
	_, err := io.Copy(guest, server) // within the kernel, if it can
	return err
}

func (r *replies) watch(data []byte) {
	r.serverSpoke.Store(true)
	if next := r.awaited.Load(); next != nil {
		next.start = append(next.start, data[:min(len(data), cap(next.start)-len(next.start))]...)
		if len(next.start) == cap(next.start) {
			r.awaited.Store(nil)
			close(next.full)
		}
	}
}

// expect is called before a request is released. Its result waits for that many bytes of the reply, or the server's end.
func (r *replies) expect(size int) (wait func() []byte) {
	next := &reply{start: make([]byte, 0, size), full: make(chan struct{})}
	r.awaited.Store(next)
	return func() []byte {
		select {
		case <-next.full:
		case <-r.ended:
		}
		return next.start
	}
}
