package e2b

import (
	"cmp"
	_ "embed"
	"encoding/json"
	"errors"
	"fmt"
	"net/http"
	"sync"

	"github.com/forkd/forkd/core/sandbox/commands"

	"github.com/forkd/forkd/core/errdefs"
	"github.com/forkd/forkd/core/guest"
	"github.com/forkd/forkd/core/guest/wire"
)

// The contexts live in the warm interpreter, so a fork has them. A snapshot keeps the version that it first got.
var (
	//go:embed contexts.py
	contextsSource string
	//go:embed kernel.js
	kernelSource string
)

// loader is one expression, which leaves no name in the user's namespace.
const loader = `(lambda m: (hasattr(m, "serve") or exec(compile(%s, "<forkd e2b>", "exec"), vars(m)) or m.__dict__.update(KERNEL=%s), m.serve(%s))[1])` +
	`(__import__("sys").modules.setdefault("forkd_e2b", type(__import__("sys"))("forkd_e2b")))`

// literal is a Python string for any text. JSON's escapes are all Python's too.
func literal(text string) string {
	encoded, _ := json.Marshal(text)
	return string(encoded)
}

type executeRequest struct {
	Code      string            `json:"code"`
	ContextID string            `json:"context_id"`
	Language  string            `json:"language"`
	EnvVars   map[string]string `json:"env_vars"`
}

type contextRequest struct {
	Language string `json:"language"`
	Cwd      string `json:"cwd"`
}

func (b *Bridge) interpreterRoutes() {
	routes := b.interpreter
	route(b, routes, "GET /health", func(http.ResponseWriter, *http.Request, none) (reply, error) { return reply{http.StatusOK, "OK"}, nil })
	route(b, routes, "POST /execute", func(w http.ResponseWriter, r *http.Request, in executeRequest) (reply, error) {
		if in.ContextID != "" && in.Language != "" {
			return reply{}, errdefs.Invalid.Errorf("give only one of context_id and language")
		} else if err := guest.CheckEnv(in.EnvVars); err != nil {
			return reply{}, err
		}
		request := event{"op": "run", "code": in.Code, "id": in.ContextID, "language": in.Language, "env": targetOf(r.Context()).env(in.EnvVars)}
		return b.ask(w, r, request, in.Code)
	})
	route(b, routes, "POST /contexts", func(w http.ResponseWriter, r *http.Request, in contextRequest) (reply, error) {
		return b.ask(w, r, event{"op": "create", "language": in.Language, "cwd": in.Cwd}, "# create a context")
	})
	route(b, routes, "GET /contexts", func(w http.ResponseWriter, r *http.Request, _ none) (reply, error) {
		return b.ask(w, r, event{"op": "list"}, "# list the contexts")
	})
	for pattern, op := range map[string]string{"POST /contexts/{context}/restart": "restart", "DELETE /contexts/{context}": "remove"} {
		route(b, routes, pattern, func(w http.ResponseWriter, r *http.Request, _ none) (reply, error) {
			id := r.PathValue("context")
			b.runs.interrupt(targetOf(r.Context()).ID, id)
			return b.ask(w, r, event{"op": op, "id": id}, fmt.Sprintf("# %s the context %s", op, id))
		})
	}
}

// ask has the guest's contexts serve a request. If the client hangs up, that is interrupted.
func (b *Bridge) ask(w http.ResponseWriter, r *http.Request, request event, title string) (reply, error) {
	ctx, t := r.Context(), targetOf(r.Context())
	encoded, _ := json.Marshal(request)
	code := fmt.Sprintf(loader, literal(contextsSource), literal(kernelSource), literal(string(encoded)))
	process, err := b.Engine.Commands.StartProcess(ctx, t.ID, commands.ProcessSpec{Code: &code, Title: cmp.Or(title, " ")})
	if err != nil {
		return reply{}, err
	}
	interrupt := func() { b.controlIfRunning(ctx, t.ref(process), &wire.Control{Action: &wire.Control_Kill{Kill: true}}) }
	out := &execution{w: w, limit: b.Engine.Config.Limits.OutputBytes, onStart: func(id string) { b.runs.note(t.ID, id, interrupt) }}
	defer func() { b.runs.note(t.ID, out.context, nil) }()
	stop := keepAlive(keepAliveInterval, out.keepAlive)
	var reader *guest.Reader
	var offset uint64
	reader = guest.NewReader(0, func(at uint64, chunk *wire.Chunk) error {
		if at != offset {
			return errdefs.Unavailable.Errorf("OutputError: %d bytes of output are lost, since this reader fell behind", at-offset)
		}
		offset += uint64(len(chunk.GetData()))
		defer reader.Acknowledge(offset)
		return out.take(chunk)
	})
	exit, err := b.Engine.Commands.Follow(ctx, t.ref(process), reader)
	if stop(); err != nil {
		b.detach(ctx, t.ref(process))
		interrupt()
		b.breakIfDead(ctx, err)
	} else if failure := cmp.Or(exit.GetFailure(), string(out.raised)); exit.GetCode() != 0 {
		err = errors.New(cmp.Or(failure, "InterpreterError: it has ended"))
	}
	return out.finish(err)
}

// runs has the means to interrupt what each context is running.
type runs struct{ all sync.Map }

// note takes nil at the end of a run.
func (r *runs) note(sandboxID, contextID string, interrupt func()) {
	if key := [2]string{sandboxID, contextID}; interrupt == nil {
		r.all.Delete(key)
	} else {
		r.all.Store(key, interrupt)
	}
}

func (r *runs) interrupt(sandboxID, contextID string) {
	if interrupt, found := r.all.Load([2]string{sandboxID, contextID}); found {
		interrupt.(func())()
	}
}
