package client

import (
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"net/http"
	"time"

	"github.com/gorilla/websocket"

	"github.com/forkd/forkd/bridge/api"
	"github.com/forkd/forkd/bridge/internal/wsconn"
	"github.com/forkd/forkd/core/errdefs"
)

const (
	// reconnectTime is how long a stream waits for a daemon that has gone away.
	reconnectTime  = 30 * time.Second
	reconnectDelay = 100 * time.Millisecond
	ackBytes       = 256 << 10
)

// dial opens a websocket that is closed when ctx ends.
func (t *transport) dial(ctx context.Context, path string) (*wsconn.Conn, error) {
	dialer := websocket.Dialer{Proxy: http.ProxyFromEnvironment, TLSClientConfig: t.tls}
	socket, response, err := dialer.DialContext(ctx, "ws"+t.url[len("http"):]+path, http.Header{"Authorization": {"Bearer " + t.token}})
	if errors.Is(err, websocket.ErrBadHandshake) {
		return nil, t.refusal(response)
	} else if err != nil {
		return nil, t.unreachable(err)
	}
	response.Body.Close()
	conn := wsconn.New(socket)
	stop := context.AfterFunc(ctx, func() { conn.Close() })
	context.AfterFunc(conn.Broken, func() { stop() })
	return conn, nil
}

// persist repeats a call while the daemon is unavailable. The call says when it has got through.
func persist(ctx context.Context, attempt func(connected func()) error) error {
	var deadline time.Time
	for {
		err := attempt(func() { deadline = time.Time{} })
		if deadline.IsZero() {
			deadline = time.Now().Add(reconnectTime)
		}
		if ctx.Err() != nil {
			return context.Cause(ctx)
		} else if !errors.Is(err, errdefs.Unavailable) || time.Now().After(deadline) {
			return err
		}
		time.Sleep(reconnectDelay)
	}
}

// Output is a piece of a process's output, or with no Data word of a gap.
type Output struct {
	// Stream is such as api.StreamStdout.
	Stream byte
	Data   []byte
	// Lost counts the bytes that are gone.
	Lost uint64
}

// Follow passes on the process's output from offset, and returns its end. It
// resumes after a broken connection. The process waits while receive is slow.
func (p *Process) Follow(ctx context.Context, offset uint64, receive func(Output) error) (exit api.ProcessExit, err error) {
	err = persist(ctx, func(connected func()) error {
		conn, err := p.transport.dial(ctx, sandboxes+segment(p.sandbox)+"/stream")
		if err != nil {
			return err
		}
		defer conn.Close()
		// A message that cannot be sent shows in the next read.
		_ = conn.SendJSON(api.StreamRequest{Type: api.MessageAttach, Process: p.ID, Epoch: &p.Epoch, Offset: offset, Ack: true})
		for acknowledged := offset; err == nil; {
			var reply api.StreamReply
			var output Output
			switch data, err := p.transport.receive(conn, &reply); {
			case err != nil:
				return err
			case reply.Type == api.MessageExit && reply.ProcessExit != nil:
				exit = *reply.ProcessExit
				return nil
			case len(data) >= api.OutputHeaderBytes:
				output = Output{Stream: data[0], Data: data[api.OutputHeaderBytes:]}
			case reply.Gap != nil:
				output.Lost = reply.To - reply.From
			}
			if connected(); output.Lost > 0 || len(output.Data) > 0 {
				offset, err = offset+output.Lost+uint64(len(output.Data)), receive(output)
			}
			if offset-acknowledged >= ackBytes {
				acknowledged = offset
				_ = conn.SendJSON(api.StreamRequest{Type: api.MessageAck, Offset: offset})
			}
		}
		return err
	})
	return exit, err
}

// receive decodes a text message, and returns a binary one.
func (t *transport) receive(conn *wsconn.Conn, reply any) ([]byte, error) {
	kind, data, err := conn.ReadMessage()
	if err != nil {
		return nil, t.unreachable(err)
	} else if kind == websocket.BinaryMessage {
		return data, nil
	}
	var failure api.Error
	if json.Unmarshal(data, &failure) == nil && failure.Code != "" {
		return nil, &failure
	}
	if err := json.Unmarshal(data, reply); err != nil {
		return nil, fmt.Errorf("reading a message of %s: %w", t.url, err)
	}
	return nil, nil
}

// Events passes on what comes, changes and goes, after an event of the type "ready". It returns only with an error.
func (c *Client) Events(ctx context.Context, receive func(api.Event) error) error {
	conn, err := c.transport.dial(ctx, "/v1/events")
	if err != nil {
		return err
	}
	defer conn.Close()
	for err == nil {
		var event api.Event
		if _, err = c.transport.receive(conn, &event); err == nil {
			err = receive(event)
		}
	}
	return err
}
