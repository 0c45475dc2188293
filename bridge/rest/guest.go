package rest

import (
	"bytes"
	"cmp"
	"context"
	"encoding/base64"
	"encoding/json"
	"fmt"
	"net/http"
	"time"

	"github.com/forkd/forkd/bridge/api"
	"github.com/forkd/forkd/bridge/internal/codec"
	"github.com/forkd/forkd/core/errdefs"
	"github.com/forkd/forkd/core/guest/wire"
	"github.com/forkd/forkd/core/sandbox/commands"
)

const defaultTimeoutSecs = 30

type guestHandlers struct{ commands *commands.Service }

func (h guestHandlers) addRoutes(m *mux) {
	registerJSON(m, route{"exec", http.MethodPost, sandboxPath + "/exec", "Run a program", 0}.with(m, runsGuestCode), h.exec)
	registerJSON(m, route{"eval", http.MethodPost, sandboxPath + "/eval", "Run Python in the warm interpreter", 0}.with(m, runsGuestCode), h.eval)
	registerJSON(m, route{"ping", http.MethodPost, sandboxPath + "/ping", "Ask the guest whether it is there", 0}, answering[sandboxInput](h.commands.Ping, encodePong))
}

func timeout(seconds *float64) time.Duration {
	return codec.Duration(valueOr(seconds, defaultTimeoutSecs))
}

func (h guestHandlers) exec(ctx context.Context, in *sandboxCall[api.ExecRequest]) (api.ExecResult, error) {
	request := in.Body
	// The JSON encoder replaces the bytes that are not UTF-8.
	stdin, encode := []byte(request.Stdin), func(data []byte) string { return string(data) }
	if request.Encoding == api.Base64 {
		var err error
		if stdin, err = base64.StdEncoding.DecodeString(request.Stdin); err != nil {
			return api.ExecResult{}, errdefs.Invalid.Errorf("stdin: %w", err)
		}
		encode = base64.StdEncoding.EncodeToString
	}
	outcome, err := h.commands.Exec(ctx, in.ID, commands.Command{
		Args: request.Args, Env: request.Env, Dir: request.Cwd, User: request.User, Service: request.Service, Session: request.Session,
		Stdin: stdin, Timeout: timeout(request.TimeoutSecs),
	})
	if err != nil {
		return api.ExecResult{}, err
	}
	stderr := outcome.Output.Bytes(wire.Stream_STREAM_STDERR)
	if failure := outcome.Exit.GetFailure(); failure != "" {
		stderr = fmt.Appendf(stderr, "forkd: %s\n", failure)
	}
	return api.ExecResult{Stdout: encode(outcome.Output.Bytes(wire.Stream_STREAM_STDOUT)), Stderr: encode(stderr), Ending: encodeEnding(outcome)}, nil
}

func (h guestHandlers) eval(ctx context.Context, in *sandboxCall[api.EvalRequest]) (api.EvalResult, error) {
	limit := timeout(in.Body.TimeoutSecs)
	outcome, err := h.commands.Eval(ctx, in.ID, commands.Code{Source: in.Body.Code, Title: in.Body.Title, AsValue: in.Body.AsValue, Timeout: limit})
	if err != nil {
		return api.EvalResult{}, err
	}
	text := func(stream wire.Stream) string { return string(outcome.Output.Bytes(stream)) }
	raised := text(wire.Stream_STREAM_ERROR)
	if outcome.Exit.GetTimedOut() {
		raised = fmt.Sprintf("TimeoutError: the code was interrupted after %s", limit)
	}
	result := api.EvalResult{
		Error: nullIfZero(cmp.Or(outcome.Exit.GetFailure(), raised)), Traceback: nullIfZero(text(wire.Stream_STREAM_TRACEBACK)),
		Stdout: text(wire.Stream_STREAM_STDOUT), Stderr: text(wire.Stream_STREAM_STDERR), Ending: encodeEnding(outcome),
		Outputs: decodeDisplays(outcome.Output.Bytes(wire.Stream_STREAM_DISPLAY)),
	}
	if outcome.Exit.GetHasResult() && result.Error == nil {
		result.Result = new(text(wire.Stream_STREAM_RESULT))
	}
	return result, nil
}

// decodeDisplays leaves out a line that is no JSON object, such as one that the output limit cut.
func decodeDisplays(lines []byte) []map[string]any {
	displays := []map[string]any{}
	for line := range bytes.Lines(lines) {
		var display map[string]any
		decoder := json.NewDecoder(bytes.NewReader(line))
		decoder.UseNumber()
		if decoder.Decode(&display) == nil && len(display) > 0 {
			displays = append(displays, display)
		}
	}
	return displays
}

func encodeEnding(outcome *commands.Outcome) api.Ending {
	exit := codec.Exit(outcome.Exit)
	return api.Ending{
		ExitCode: exit.ExitCode, TimedOut: exit.TimedOut, OOMKilled: exit.OOMKilled, Truncated: outcome.Output.Truncated, DurationMS: exit.DurationMS,
	}
}

func encodePong(pong *wire.Pong) api.Pong {
	return api.Pong{
		Pong: true, NumpyVersion: cmp.Or(pong.GetNumpyVersion(), "not-installed"),
		Pid: int(pong.GetInterpreterPid()), AgentLang: "python", WarmupReady: pong.GetInterpreterPid() != 0,
	}
}
