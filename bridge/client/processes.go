package client

import (
	"context"
	"errors"
	"fmt"
	"io"
	"net/http"

	"github.com/forkd/forkd/bridge/api"
)

// inputPiece is the most input in one call.
const inputPiece = 512 << 10

// Process is a handle of one process, which is void once its sandbox is rolled back.
type Process struct {
	// Process is as it was when the handle was made.
	api.Process
	transport *transport
	sandbox   string
}

// StartProcess starts a command or code that runs on without its caller.
func (c *Client) StartProcess(ctx context.Context, id string, request api.ProcessRequest) (*Process, error) {
	process, err := callOnce[api.Process](ctx, c.transport, sandboxes+segment(id)+"/processes", request)
	return &Process{process, c.transport, id}, err
}

// Process finds a process.
func (c *Client) Process(ctx context.Context, id, processID string) (*Process, error) {
	process, err := call[api.Process](ctx, c.transport, http.MethodGet, sandboxes+segment(id)+"/processes"+segment(processID), nil)
	return &Process{process, c.transport, id}, err
}

// Processes lists those that run and the last that ended, the oldest first.
func (c *Client) Processes(ctx context.Context, id string) ([]api.Process, error) {
	return call[[]api.Process](ctx, c.transport, http.MethodGet, sandboxes+segment(id)+"/processes", nil)
}

func (p *Process) path(action string) string {
	return fmt.Sprintf("/v1/sandboxes%s/processes%s%s?epoch=%d", segment(p.sandbox), segment(p.ID), action, p.Epoch)
}

// Kill returns once the process has ended, with all that it started.
func (p *Process) Kill(ctx context.Context) error {
	return p.transport.do(ctx, http.MethodDelete, p.path(""), nil)
}

// Signal sends a signal, such as "TERM", to the process's group.
func (p *Process) Signal(ctx context.Context, signal string) error {
	return p.transport.do(ctx, http.MethodPost, p.path("/signal"), api.SignalRequest{Signal: signal})
}

// Resize resizes the process's terminal.
func (p *Process) Resize(ctx context.Context, size api.Window) error {
	return p.transport.do(ctx, http.MethodPost, p.path("/resize"), size)
}

// Send returns once the process has taken the input, or takes no more.
func (p *Process) Send(ctx context.Context, input api.InputRequest) (api.InputResult, error) {
	return call[api.InputResult](ctx, p.transport, http.MethodPost, p.path("/input"), input)
}

// Feed sends all of source as it comes, and then ends the input. It stops
// early if the process takes no more. Unless the process has a terminal, it must be the only writer.
func (p *Process) Feed(ctx context.Context, source io.Reader) error {
	buffer := make([]byte, inputPiece)
	for offset := p.InputOffset; ; {
		n, err := source.Read(buffer)
		if err != nil && !errors.Is(err, io.EOF) {
			return err
		}
		input := api.InputRequest{Data: buffer[:n], Close: err != nil}
		if !p.PTY {
			input.Offset = &offset
		}
		var taken api.InputResult
		err = persist(ctx, func(func()) (err error) {
			taken, err = p.Send(ctx, input)
			return err
		})
		if offset += uint64(n); err != nil || taken.Closed || input.Close {
			return err
		}
	}
}
