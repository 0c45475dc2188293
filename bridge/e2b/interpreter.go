package e2b

import (
	"cmp"
	_ "embed"
	"encoding/json"
	"errors"
	"fmt"
	"net/http"

	"github.com/forkd/forkd/bridge/internal/codec"
	"github.com/forkd/forkd/core/errdefs"
	"github.com/forkd/forkd/core/guest"
	"github.com/forkd/forkd/core/sandbox/commands"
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

func (g *guestServer) interpreterRoutes() {
	routes := g.interpreter
	route(routes, "GET /health", func(http.ResponseWriter, *http.Request, none) (reply, error) { return reply{http.StatusOK, "OK"}, nil })
	route(routes, "POST /execute", func(w http.ResponseWriter, r *http.Request, in executeRequest) (reply, error) {
		if in.ContextID != "" && in.Language != "" {
			return reply{}, errdefs.Invalid.Errorf("give only one of context_id and language")
		} else if err := guest.CheckEnv(in.EnvVars); err != nil {
			return reply{}, err
		}
		request := event{"op": "run", "code": in.Code, "id": in.ContextID, "language": in.Language, "env": targetOf(r.Context()).env(in.EnvVars)}
		return g.ask(w, r, request, in.Code)
	})
	route(routes, "POST /contexts", func(w http.ResponseWriter, r *http.Request, in contextRequest) (reply, error) {
		return g.ask(w, r, event{"op": "create", "language": in.Language, "cwd": in.Cwd}, "# create a context")
	})
	route(routes, "GET /contexts", func(w http.ResponseWriter, r *http.Request, _ none) (reply, error) {
		return g.ask(w, r, event{"op": "list"}, "# list the contexts")
	})
	for pattern, op := range map[string]string{"POST /contexts/{context}/restart": "restart", "DELETE /contexts/{context}": "remove"} {
		route(routes, pattern, func(w http.ResponseWriter, r *http.Request, _ none) (reply, error) {
			id := r.PathValue("context")
			if interrupt := g.runs.Get(targetOf(r.Context()).key(id)); interrupt != nil {
				interrupt()
			}
			return g.ask(w, r, event{"op": op, "id": id}, fmt.Sprintf("# %s the context %s", op, id))
		})
	}
}

// ask has the guest's contexts serve a request. If the client hangs up, that is interrupted.
func (g *guestServer) ask(w http.ResponseWriter, r *http.Request, request event, title string) (reply, error) {
	ctx, t := r.Context(), targetOf(r.Context())
	encoded, _ := json.Marshal(request)
	code := fmt.Sprintf(loader, literal(contextsSource), literal(kernelSource), literal(string(encoded)))
	process, err := g.Engine.Commands.StartProcess(ctx, t.ID, commands.ProcessSpec{Code: &code, Title: cmp.Or(title, " ")})
	if err != nil {
		return reply{}, err
	}
	interrupt := func() { g.controlIfRunning(ctx, t.ref(process), codec.Kill()) }
	out := &execution{w: w, limit: g.Engine.Config.Limits.OutputBytes, onStart: func(id string) { g.runs.Put(t.key(id), interrupt) }}
	defer func() { g.runs.Take(t.key(out.context)) }()
	stop := keepAlive(keepAliveInterval, out.keepAlive)
	exit, err := g.Engine.Commands.Follow(ctx, t.ref(process), losslessReader(0, "OutputError: ", out.take))
	if stop(); err != nil {
		g.detach(ctx, t.ref(process))
		interrupt()
		g.breakIfDead(ctx, err)
	} else if failure := cmp.Or(exit.GetFailure(), string(out.raised)); exit.GetCode() != 0 {
		err = errors.New(cmp.Or(failure, "InterpreterError: it has ended"))
	}
	return out.finish(err)
}
