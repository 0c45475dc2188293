package mcp

import (
	"cmp"
	"context"
	"encoding/json"
	"time"

	"github.com/forkd/forkd/bridge/api"
	"github.com/forkd/forkd/bridge/client"
	"github.com/forkd/forkd/core/errdefs"
)

const maxCandidates = 64

type exploreInput struct {
	Target
	Candidates  []string `json:"candidates" jsonschema:"A shell command for each attempt, which fails if that does"`
	Check       string   `json:"check,omitempty" jsonschema:"A shell command that must then succeed, such as the tests"`
	Score       string   `json:"score,omitempty" jsonschema:"A shell command that prints a number on its last line. The highest wins, and a tie goes to the first"`
	Cwd         string   `json:"cwd,omitempty"`
	TimeoutSecs float64  `json:"timeout_secs,omitempty" jsonschema:"For each attempt. Default 300"`
	GoodEnough  *float64 `json:"good_enough,omitempty" jsonschema:"Stop at the first score that is at least this"`
	DryRun      bool     `json:"dry_run,omitempty" jsonschema:"Leave the sandbox as it was"`
}

type undoInput struct {
	Target
	Steps  int `json:"steps,omitempty" jsonschema:"How many of the last commands and evals. Default 1"`
	Before int `json:"before,omitempty" jsonschema:"In place of steps, an index from get_history"`
}

func (s *server) exploringTools() {
	tool(s, "explore", changes, "Try several commands at once, each in its own copy of a sandbox with no network. "+
		"The sandbox becomes the best copy, or stays as it was if all fail.", s.explore)
	tool(s, "get_history", reads, "List the commands and evals that a sandbox has run.", func(ctx context.Context, in Target) ([]any, error) {
		entries, err := s.Daemon.History(ctx, in.SandboxID)
		return lastItems(entries, func(entry api.HistoryEntry) map[string]any {
			return map[string]any{"index": entry.Index, "text": clip(entry.Text, 120), "outcome": entry.Outcome, "undone": entry.Undone, "checkpoint": entry.Checkpoint}
		}), err
	})
	tool(s, "undo", changes, "Put a sandbox's files, processes and variables back to before a command or eval. It must have been spawned with checkpoints.",
		func(ctx context.Context, in undoInput) (brief, error) {
			sandbox, err := s.Daemon.Undo(ctx, in.SandboxID, api.UndoRequest{Steps: in.Steps, Before: in.Before})
			return briefOf(sandbox), err
		})
}

func (s *server) explore(ctx context.Context, in exploreInput) (client.Explored, error) {
	if len(in.Candidates) == 0 || len(in.Candidates) > maxCandidates || in.SandboxID == "" {
		return client.Explored{}, errdefs.Invalid.Errorf("give a sandbox_id, and 1 to %d candidates", maxCandidates)
	}
	trial := client.Trial{Check: in.Check, Score: in.Score, Cwd: in.Cwd}
	for _, candidate := range in.Candidates {
		trial.Commands = append(trial.Commands, api.Shell(candidate))
	}
	result, err := s.Daemon.Explore(ctx, in.SandboxID, client.Exploration{
		Count: len(trial.Commands), Try: trial.Try(s.Daemon), GoodEnough: in.GoodEnough, DiscardWinner: in.DryRun, KeepOutbox: in.DryRun,
		Timeout: time.Duration(min(cmp.Or(in.TimeoutSecs, 300), 1e6) * float64(time.Second)),
	})
	for i := range result.Attempts {
		result.Attempts[i].Output = clip(result.Attempts[i].Output, 2*maxText/max(2, len(result.Attempts)))
	}
	for i, item := range result.Outbox {
		if limit := maxText / len(result.Outbox); len(item.Message) > limit {
			result.Outbox[i].Message, _ = json.Marshal(clip(string(item.Message), limit))
		}
		result.Outbox[i].URL = clip(item.URL, 200)
	}
	return result, err
}
