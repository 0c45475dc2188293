package mcp

import (
	"context"
	"encoding/base64"

	sdk "github.com/modelcontextprotocol/go-sdk/mcp"

	"github.com/forkd/forkd/bridge/api"
	"github.com/forkd/forkd/core/errdefs"
)

type execInput struct {
	Target
	Args        []string          `json:"args,omitempty" jsonschema:"A program and its arguments, run without a shell"`
	Command     string            `json:"command,omitempty" jsonschema:"A shell command, in place of args"`
	Session     string            `json:"session,omitempty" jsonschema:"Any name. The command runs in the shell of that name, which keeps its directory, variables and functions from call to call"`
	TimeoutSecs *float64          `json:"timeout_secs,omitempty" jsonschema:"Default 30"`
	Cwd         string            `json:"cwd,omitempty"`
	Env         map[string]string `json:"env,omitempty"`
	Stdin       string            `json:"stdin,omitempty"`
}

type evalInput struct {
	Target
	Code        string   `json:"code" jsonschema:"Statements. The result is the repr of a final expression"`
	TimeoutSecs *float64 `json:"timeout_secs,omitempty" jsonschema:"Default 30"`
}

// evaluated has the text of what was displayed, and gives its pictures as content of their own.
type evaluated struct {
	api.EvalResult
	pictures []sdk.Content
}

func (e evaluated) images() []sdk.Content { return e.pictures }

func (s *server) guestTools() {
	tool(s, "exec_command", changes, "Run a command in a sandbox, and wait for its end. Of long output the start and the end are kept.",
		func(ctx context.Context, in execInput) (api.ExecResult, error) {
			if (in.Command == "") == (len(in.Args) == 0) {
				return api.ExecResult{}, errdefs.Invalid.Errorf("give either command or args")
			} else if in.Session != "" && in.Command == "" {
				return api.ExecResult{}, errdefs.Invalid.Errorf("a session takes a command, and no args")
			} else if in.Session != "" {
				in.Args = []string{in.Command}
			} else if in.Command != "" {
				in.Args = api.Shell(in.Command)
			}
			result, err := s.Daemon.Exec(ctx, in.SandboxID, api.ExecRequest{Args: in.Args, Session: in.Session, TimeoutSecs: in.TimeoutSecs, Cwd: in.Cwd, Env: in.Env, Stdin: in.Stdin})
			result.Truncated = clipAll(&result.Stdout, &result.Stderr) || result.Truncated
			return result, err
		})
	tool(s, "eval_code", changes, "Run Python in a sandbox's interpreter, which keeps its variables from call to call. Charts come back as images.",
		func(ctx context.Context, in evalInput) (evaluated, error) {
			result, err := s.Daemon.Eval(ctx, in.SandboxID, api.EvalRequest{Code: in.Code, TimeoutSecs: in.TimeoutSecs})
			return forModel(result), err
		})
}

func forModel(result api.EvalResult) evaluated {
	e := evaluated{EvalResult: result}
	e.Outputs, e.Truncated = []map[string]any{}, clipAll(&e.Stdout, &e.Stderr, e.Result, e.Error, e.Traceback) || e.Truncated
	budget := maxText
	for _, output := range result.Outputs {
		if text, _ := output["text/plain"].(string); text != "" && budget > 0 && len(e.Outputs) < maxItems {
			e.Outputs = append(e.Outputs, map[string]any{"text/plain": clip(text, budget)})
			budget -= len(text)
		} else if text != "" {
			e.Truncated = true
		}
		for _, kind := range []string{"image/png", "image/jpeg"} {
			encoded, _ := output[kind].(string)
			if data, err := base64.StdEncoding.DecodeString(encoded); err != nil || len(data) == 0 {
				continue
			} else if len(e.pictures) < maxImages && len(encoded) <= maxImageBytes {
				e.pictures = append(e.pictures, &sdk.ImageContent{Data: data, MIMEType: kind})
			} else {
				e.Truncated = true
			}
			break
		}
	}
	e.Truncated = e.Truncated || budget < 0
	return e
}
