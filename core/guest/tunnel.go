package guest

import (
	"context"
	"io"
	"net"
	"slices"
	"sync"
	"time"

	"github.com/forkd/forkd/core/errdefs"
	"github.com/forkd/forkd/core/guest/wire"
)

// Tunnel is a TCP connection to a server in the guest, which lasts through
// snapshots. One goroutine may read while another writes.
type Tunnel struct {
	client jobs
	job    uint64
	ctx    context.Context
	close  func()

	unread        []*wire.Chunk
	exit          *wire.Exit
	read, written uint64
}

// Dial connects to a port of the guest. The tunnel ends with ctx, and must be closed in any case.
func (c jobs) Dial(ctx context.Context, port uint16) (*Tunnel, error) {
	return c.openTunnel(ctx, &wire.Start{Work: &wire.Start_Connect{Connect: uint32(port)}})
}

// DialOutside is Dial to a HOST:PORT that the guest itself connects to, under its network policy.
func (c jobs) DialOutside(ctx context.Context, address string) (*Tunnel, error) {
	return c.openTunnel(ctx, &wire.Start{Work: &wire.Start_Dial{Dial: address}})
}

func (c jobs) openTunnel(ctx context.Context, start *wire.Start) (*Tunnel, error) {
	ctx, cancel := context.WithCancelCause(ctx)
	t := &Tunnel{client: c, job: newID(), ctx: ctx}
	t.close = sync.OnceFunc(func() {
		cancel(net.ErrClosed)
		c.release(ctx, t.job, true)
	})
	start.Job = t.job
	err := t.receive(&wire.Request{Op: &wire.Request_Start{Start: start}})
	if err == nil && t.read == 0 {
		err = t.failure()
	}
	if err != nil {
		t.close()
		return nil, err
	}
	return t, nil
}

// Context ends with the tunnel.
func (t *Tunnel) Context() context.Context { return t.ctx }

func (t *Tunnel) receive(request *wire.Request) error {
	reply, err := t.client.call(t.ctx, request)
	if err != nil {
		return err
	}
	output := reply.GetOutput()
	if output == nil || output.GetOffset() != t.read {
		return errLostOutput(t.read)
	}
	t.unread, t.exit = output.GetChunks(), output.GetExit()
	for _, chunk := range t.unread {
		t.read += uint64(len(chunk.GetData()))
	}
	return nil
}

func (t *Tunnel) failure() error {
	if failure := t.exit.GetFailure(); failure != "" {
		return errdefs.Unavailable.Errorf("%.300s", failure)
	}
	return nil
}

func (t *Tunnel) Read(buffer []byte) (n int, err error) {
	for len(t.unread) == 0 && err == nil {
		if t.exit == nil {
			err = t.receive(&wire.Request{Op: &wire.Request_Read{Read: &wire.Read{Job: t.job, Offset: t.read}}})
		} else if err = t.failure(); err == nil {
			err = io.EOF
		}
	}
	for len(t.unread) > 0 && n < len(buffer) {
		chunk := t.unread[0]
		size := copy(buffer[n:], chunk.GetData())
		if n, chunk.Data = n+size, chunk.GetData()[size:]; len(chunk.GetData()) == 0 {
			t.unread = t.unread[1:]
		}
	}
	return n, err
}

func (t *Tunnel) Write(data []byte) (n int, err error) {
	for piece := range slices.Chunk(data, wire.MaxData) {
		taken, err := t.client.write(t.ctx, &wire.Write{Job: t.job, Offset: t.written, Data: piece})
		if err != nil {
			return n, err
		} else if taken.GetClosed() {
			return n, io.ErrClosedPipe
		}
		n, t.written = n+len(piece), t.written+uint64(len(piece))
	}
	return n, nil
}

// CloseWrite tells the server that nothing more will come.
func (t *Tunnel) CloseWrite() error {
	_, err := t.client.write(t.ctx, &wire.Write{Job: t.job, Offset: t.written, Close: true})
	return err
}

// Close ends both directions.
func (t *Tunnel) Close() error {
	t.close()
	return nil
}

// Conn is the tunnel for an HTTP transport. It has no deadlines, which that does not use.
func (t *Tunnel) Conn() net.Conn { return tunnelConn{t} }

type tunnelConn struct{ *Tunnel }

func (tunnelConn) LocalAddr() net.Addr              { return &net.TCPAddr{} }
func (tunnelConn) RemoteAddr() net.Addr             { return &net.TCPAddr{} }
func (tunnelConn) SetDeadline(time.Time) error      { return nil }
func (tunnelConn) SetReadDeadline(time.Time) error  { return nil }
func (tunnelConn) SetWriteDeadline(time.Time) error { return nil }
