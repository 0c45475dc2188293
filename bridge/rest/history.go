package rest

import (
	"context"
	"fmt"
	"net/http"

	"github.com/danielgtaylor/huma/v2"

	"github.com/forkd/forkd/bridge/api"
	"github.com/forkd/forkd/core/sandbox/history"
)

func addHistoryRoutes(m *mux, steps *history.Service) {
	registerJSON(m, route{"history", http.MethodGet, sandboxPath + "/history", "List the commands and code that a sandbox has run", 0}, answering[sandboxInput](steps.List, each(encodeStep)))
	registerJSON(m, route{"undo", http.MethodPost, sandboxPath + "/undo", "Go back to the checkpoint from before a step", 0},
		func(ctx context.Context, in *sandboxCall[*api.UndoRequest]) (api.Sandbox, error) {
			request := valueOr(in.Body, api.UndoRequest{})
			return encoded(steps.Undo(ctx, in.ID, history.Target{Steps: request.Steps, Before: request.Before}))
		})
}

func encodeStep(entry history.Entry) api.HistoryEntry {
	step := api.HistoryEntry{
		Index: entry.Index, After: entry.After, Kind: string(entry.Kind), Text: entry.Text, AtUnix: unixSeconds(entry.At), Outcome: "unfinished",
		Checkpoint: nullIfZero(entry.Checkpoint), Branches: append([]string{}, entry.Branches...), Undone: entry.Undone,
	}
	if outcome := entry.Outcome; outcome != nil {
		step.ExitCode, step.Error, step.DurationMS = outcome.ExitCode, nullIfZero(outcome.Error), new(float64(outcome.Duration.Microseconds())/1000)
		switch {
		case outcome.TimedOut:
			step.Outcome = "timed_out"
		case valueOr(outcome.ExitCode, 1) == 0:
			step.Outcome = "ok"
		default:
			step.Outcome = "failed"
		}
	}
	return step
}

// checkpointsSchema describes api.Checkpoints, which keeps that package free of the web framework.
type checkpointsSchema struct{}

func (checkpointsSchema) Schema(huma.Registry) *huma.Schema {
	return &huma.Schema{
		Description: fmt.Sprintf("Take a snapshot before each command and eval, and keep this many. true is %d", api.DefaultCheckpoints),
		OneOf:       []*huma.Schema{{Type: huma.TypeBoolean}, {Type: huma.TypeInteger, Minimum: new(0.0), Maximum: new(float64(api.MaxCheckpoints))}},
	}
}
