package e2b

import (
	"cmp"
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"slices"
	"strings"
	"sync"
	"syscall"
	"time"

	"connectrpc.com/connect"

	"github.com/forkd/forkd/bridge/internal/codec"
	"github.com/forkd/forkd/core/errdefs"
	"github.com/forkd/forkd/core/guest"
	"github.com/forkd/forkd/core/guest/wire"
	"github.com/forkd/forkd/core/sandbox"
	"github.com/forkd/forkd/core/sandbox/commands"
)

const (
	// detachTimeout bounds telling a guest that its reader has left.
	detachTimeout = 10 * time.Second
	// promptPatience is how long a new terminal is held back for its shell's prompt, since what is typed before that is echoed twice.
	promptPatience = 5 * time.Second
)

type processConfig struct {
	Cmd  string            `json:"cmd"`
	Args []string          `json:"args,omitempty"`
	Envs map[string]string `json:"envs,omitempty"`
	Cwd  string            `json:"cwd,omitempty"`
}

// processInfo is kept in the guest, as its process's note, so that a fork has it too.
type processInfo struct {
	Config processConfig `json:"config"`
	Pid    int32         `json:"pid,omitempty"`
	Tag    string        `json:"tag,omitempty"`
}

type terminal struct {
	Size struct {
		Cols uint16 `json:"cols"`
		Rows uint16 `json:"rows"`
	} `json:"size"`
}

func (t *terminal) window() *wire.Window {
	if t == nil {
		return nil
	}
	return &wire.Window{Cols: uint32(cmp.Or(t.Size.Cols, 80)), Rows: uint32(cmp.Or(t.Size.Rows, 24))}
}

type startRequest struct {
	Process processConfig `json:"process"`
	PTY     *terminal     `json:"pty"`
	Tag     string        `json:"tag"`
	Stdin   *bool         `json:"stdin"`
}

// processRequest is the body of every call on a process that exists.
type processRequest struct {
	Process struct {
		Pid int32  `json:"pid"`
		Tag string `json:"tag"`
	} `json:"process"`
	PTY   *terminal `json:"pty"`
	Input struct {
		Stdin []byte `json:"stdin"`
		PTY   []byte `json:"pty"`
	} `json:"input"`
	Signal string `json:"signal"`
}

func processEvent(kind string, fields event) event { return event{"event": event{kind: fields}} }

func (g *guestServer) processRoutes() {
	const service = "/process.Process/"
	sandboxes, idle := g.Engine.Commands, processEvent("keepalive", event{})
	streaming(g, service+"Start", idle, g.start)
	streaming(g, service+"Connect", idle, func(ctx context.Context, c call, in processRequest, send func(event) error) error {
		process, err := g.findProcess(ctx, c, in)
		if err != nil {
			return err
		}
		return g.follow(ctx, c, process, process.GetOutputOffset(), send)
	})
	unary(g, service+"List", g.listProcesses)
	onRunning := func(method string, act func(context.Context, commands.ProcessRef, commands.Process, processRequest) error) {
		unary(g, service+method, func(ctx context.Context, c call, in processRequest) (none, error) {
			process, err := g.findProcess(ctx, c, in)
			if err != nil || process.GetExit() != nil {
				return none{}, cmp.Or(err, errdefs.NotFound.Errorf("process %d not found: it has ended", process.GetPid()))
			}
			return none{}, act(ctx, c.ref(process), process, in)
		})
	}
	onRunning("SendInput", func(ctx context.Context, ref commands.ProcessRef, process commands.Process, in processRequest) error {
		data := slices.Concat(in.Input.Stdin, in.Input.PTY)
		taken, err := sandboxes.Feed(ctx, ref, guest.Input{Data: data})
		if err == nil && taken.GetClosed() && len(data) > 0 {
			return errdefs.Conflict.Errorf("process %d takes no input: start it with stdin", process.GetPid())
		}
		return err
	})
	onRunning("CloseStdin", func(ctx context.Context, ref commands.ProcessRef, process commands.Process, _ processRequest) error {
		if process.GetTerminal() {
			return errdefs.Conflict.Errorf("a terminal's input cannot be closed: send it Ctrl-D")
		}
		_, err := sandboxes.Feed(ctx, ref, guest.Input{Close: true})
		return err
	})
	onRunning("SendSignal", func(ctx context.Context, ref commands.ProcessRef, _ commands.Process, in processRequest) (err error) {
		if in.Signal != "SIGNAL_SIGKILL" {
			return sandboxes.Signal(ctx, ref, strings.TrimPrefix(in.Signal, "SIGNAL_"))
		}
		_, err = sandboxes.Control(ctx, ref, codec.Kill()) // which waits until it is reaped
		return err
	})
	onRunning("Update", func(ctx context.Context, ref commands.ProcessRef, _ commands.Process, in processRequest) (err error) {
		if in.PTY != nil {
			_, err = sandboxes.Control(ctx, ref, &wire.Control{Action: &wire.Control_Resize{Resize: in.PTY.window()}})
		}
		return err
	})
}

func (t target) ref(process commands.Process) commands.ProcessRef {
	return commands.ProcessRef{Sandbox: t.ID, Process: process.ID(), Epoch: &process.Epoch}
}

// start gives the process the call's deadline, which holds also after its client has left.
func (g *guestServer) start(ctx context.Context, c call, in startRequest, send func(event) error) error {
	spec := commands.ProcessSpec{OpenStdin: !isOff(in.Stdin), Terminal: in.PTY.window()}
	spec.Command = commands.Command{Args: append([]string{in.Process.Cmd}, in.Process.Args...), Env: c.env(in.Process.Envs), Dir: in.Process.Cwd, User: c.user}
	if rest, found := strings.CutPrefix(spec.Dir+"/", "~/"); found && c.Dir == "" {
		spec.Dir = rest
	}
	if deadline, ok := ctx.Deadline(); ok {
		spec.Timeout = max(time.Until(deadline), 1)
	}
	if spec.Note, _ = json.Marshal(processInfo{Config: in.Process, Tag: in.Tag}); len(spec.Note) > wire.MaxNote {
		spec.Note, _ = json.Marshal(processInfo{Tag: in.Tag})
	}
	process, err := g.Engine.Commands.StartProcess(ctx, c.ID, spec)
	if err != nil {
		return err
	} else if process.GetPid() == 0 {
		return errdefs.Invalid.Errorf("%.1000s", process.GetExit().GetFailure())
	}
	return g.follow(ctx, c, process, 0, send)
}

func (g *guestServer) follow(ctx context.Context, c call, process commands.Process, offset uint64, send func(event) error) error {
	begin := sync.OnceValue(func() error { return send(processEvent("start", event{"pid": process.GetPid()})) })
	reader := losslessReader(offset, "", func(chunk *wire.Chunk) error {
		if err := begin(); err != nil {
			return err
		}
		stream := "stdout"
		if process.GetTerminal() {
			stream = "pty"
		} else if chunk.GetStream() == wire.Stream_STREAM_STDERR {
			stream = "stderr"
		}
		return send(processEvent("data", event{stream: chunk.GetData()}))
	})
	if process.GetTerminal() && offset == 0 {
		defer time.AfterFunc(promptPatience, func() { _ = begin() }).Stop()
	} else {
		_ = begin() // which gives its error again
	}
	exit, err := g.Engine.Commands.Follow(ctx, c.ref(process), reader)
	if err = cmp.Or(begin(), err); err != nil {
		g.detach(ctx, c.ref(process))
		return err
	} else if exit.GetTimedOut() {
		return connect.NewError(connect.CodeDeadlineExceeded, errors.New("the command was killed at its timeout"))
	}
	return send(processEvent("end", endOf(exit)))
}

// losslessReader fails at a gap in the output, which E2B's protocols cannot show. The error starts with prefix.
func losslessReader(offset uint64, prefix string, take func(*wire.Chunk) error) (reader *guest.Reader) {
	reader = guest.NewReader(offset, func(at uint64, chunk *wire.Chunk) error {
		if at != offset {
			return errdefs.Unavailable.Errorf("%s%d bytes of output are lost, since this reader fell behind", prefix, at-offset)
		}
		offset += uint64(len(chunk.GetData()))
		defer reader.Acknowledge(offset)
		return take(chunk)
	})
	return reader
}

// detach lets a process write on without the reader that has left. It wakes no sandbox.
func (g *guestServer) detach(ctx context.Context, ref commands.ProcessRef) {
	g.controlIfRunning(ctx, ref, &wire.Control{Action: &wire.Control_Detach{Detach: true}})
}

func (g *guestServer) controlIfRunning(ctx context.Context, ref commands.ProcessRef, control *wire.Control) {
	ctx, cancel := context.WithTimeout(context.WithoutCancel(ctx), detachTimeout)
	defer cancel()
	if record, _ := g.Engine.Sandboxes.Record(ctx, ref.Sandbox); record.State == sandbox.Running && g.Lifetime.Err() == nil {
		_, _ = g.Engine.Commands.Control(ctx, ref, control) // there is nobody left to tell
	}
}

func endOf(exit *wire.Exit) event {
	code := exit.GetCode()
	end := event{"exitCode": max(code, -1), "exited": code >= 0, "status": fmt.Sprint("exit status ", code)}
	if code < 0 {
		end["status"] = "signal: " + syscall.Signal(-code).String()
	}
	if code != 0 {
		end["error"] = cmp.Or(exit.GetFailure(), end["status"].(string))
	}
	return end
}

// findProcess gives the newest that matches, since a pid or a tag can be used again.
func (g *guestServer) findProcess(ctx context.Context, c call, in processRequest) (commands.Process, error) {
	processes, err := g.Engine.Commands.Processes(ctx, c.ID)
	for _, process := range slices.Backward(processes) {
		if wanted := in.Process; wanted.Pid != 0 && wanted.Pid == process.GetPid() {
			return process, nil
		} else if wanted.Tag != "" && g.describeProcess(ctx, c, process).Tag == wanted.Tag {
			return process, nil
		}
	}
	return commands.Process{}, cmp.Or(err, errdefs.NotFound.Errorf("process %.80s not found", cmp.Or(in.Process.Tag, fmt.Sprint(in.Process.Pid))))
}

// describeProcess makes do with the arguments of one that has no note.
func (g *guestServer) describeProcess(ctx context.Context, c call, process commands.Process) (info processInfo) {
	noted, _ := g.Engine.Commands.Control(ctx, c.ref(process), &wire.Control{})
	_ = json.Unmarshal(noted.GetNote(), &info)
	if args := process.GetArgs(); info.Config.Cmd == "" && len(args) > 0 {
		info.Config.Cmd, info.Config.Args = args[0], args[1:]
	}
	info.Pid = process.GetPid()
	return info
}

func (g *guestServer) listProcesses(ctx context.Context, c call, _ none) (map[string][]processInfo, error) {
	processes, err := g.Engine.Commands.Processes(ctx, c.ID)
	running := []processInfo{}
	for _, process := range processes {
		if process.GetExit() == nil && process.GetPid() != 0 && process.GetKeep() == wire.Keep_KEEP_PROCESS {
			running = append(running, g.describeProcess(ctx, c, process))
		}
	}
	return map[string][]processInfo{"processes": running}, err
}
