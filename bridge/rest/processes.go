package rest

import (
	"context"
	"fmt"
	"net/http"
	"strconv"

	"github.com/forkd/forkd/bridge/api"
	"github.com/forkd/forkd/bridge/internal/codec"
	"github.com/forkd/forkd/core/guest"
	"github.com/forkd/forkd/core/guest/wire"
	"github.com/forkd/forkd/core/sandbox/commands"
)

const (
	processesPath = sandboxPath + "/processes"
	processPath   = processesPath + "/{process}"
)

// ProcessInput is exported because huma sees only such embedded fields.
type ProcessInput struct {
	ID      string `path:"id"`
	Process string `path:"process"`
	// Epoch is text, since huma cannot tell a 0 from a number that was left out.
	Epoch string `query:"epoch" pattern:"^[0-9]{1,18}$" doc:"Fail with rolled_back unless the sandbox still has this epoch"`
}

type listProcessesInput struct {
	ID   string `path:"id"`
	Wake bool   `query:"wake" default:"true" doc:"With false, the call does not count as use, and fails with conflict unless the sandbox runs"`
}

type processCall[Request any] struct {
	ProcessInput
	Body Request
}

func (in ProcessInput) ref() commands.ProcessRef {
	ref := commands.ProcessRef{Sandbox: in.ID, Process: in.Process}
	if epoch, err := strconv.ParseUint(in.Epoch, 10, 64); err == nil {
		ref.Epoch = &epoch
	}
	return ref
}

func addProcessRoutes(m *mux, processes *commands.Service) {
	registerJSON(m, route{"start-process", http.MethodPost, processesPath, "Start a command or code that runs on without its caller", http.StatusCreated}.with(m, runsGuestCode),
		func(ctx context.Context, in *sandboxCall[api.ProcessRequest]) (api.Process, error) {
			spec, err := codec.ProcessSpec(in.Body)
			if err != nil {
				return api.Process{}, err
			}
			process, err := processes.StartProcess(ctx, in.ID, spec)
			return codec.Process(process), err
		})
	registerJSON(m, route{"list-processes", http.MethodGet, processesPath, "List those that run, and the last that ended", 0},
		func(ctx context.Context, in *listProcessesInput) ([]api.Process, error) {
			list := processes.Processes
			if !in.Wake {
				list = processes.Peek
			}
			listed, err := list(ctx, in.ID)
			return encodeAll(listed, codec.Process), err
		})
	registerJSON(m, route{"get-process", http.MethodGet, processPath, "Describe a process", 0},
		func(ctx context.Context, in *ProcessInput) (api.Process, error) {
			process, err := processes.Control(ctx, in.ref(), &wire.Control{})
			return codec.Process(process), err
		})
	register(m, route{"kill-process", http.MethodDelete, processPath, "End a process and all that it started", 0},
		func(ctx context.Context, in *ProcessInput) (*none, error) {
			_, err := processes.Control(ctx, in.ref(), codec.Kill())
			return nil, err
		})
	registerJSON(m, route{"feed-process", http.MethodPost, processPath + "/input", "Write to a process's standard input", 0},
		func(ctx context.Context, in *processCall[api.InputRequest]) (api.InputResult, error) {
			taken, err := processes.Feed(ctx, in.ref(), guest.Input{Data: in.Body.Data, Offset: in.Body.Offset, Close: in.Body.Close})
			return api.InputResult{Offset: taken.GetOffset(), Closed: taken.GetClosed()}, err
		})
	register(m, route{"signal-process", http.MethodPost, processPath + "/signal", "Send a signal to a process's group", 0},
		func(ctx context.Context, in *processCall[api.SignalRequest]) (*none, error) {
			return nil, processes.Signal(ctx, in.ref(), fmt.Sprint(in.Body.Signal))
		})
	register(m, route{"resize-process", http.MethodPost, processPath + "/resize", "Resize a process's terminal", 0},
		func(ctx context.Context, in *processCall[api.Window]) (*none, error) {
			return nil, codec.Resize(ctx, processes, in.ref(), in.Body)
		})
}
