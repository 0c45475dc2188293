package mcp

import (
	"context"
	"errors"
	"strings"

	"github.com/forkd/forkd/bridge/api"
)

// Scope is the part of a disk that a tool looks at.
type Scope struct {
	Path    string   `json:"path,omitempty" jsonschema:"A directory. Default /"`
	Exclude []string `json:"exclude,omitempty" jsonschema:"Patterns as in .gitignore. What git ignores is skipped anyway"`
}

type diffInput struct {
	Target
	Scope
	Against string `json:"against,omitempty" jsonschema:"A sandbox's id or a snapshot's tag. Default: where it was spawned or forked"`
}

type mergeInput struct {
	Target
	Scope
	From string `json:"from" jsonschema:"The sandbox whose changes to take, such as a fork"`
}

func (s *server) changeTools() {
	tool(s, "diff", reads, "List the files that a sandbox has changed, with patches.", s.diff)
	tool(s, "merge", changes, "Make in a sandbox the changes that another has made to a directory, line by line. With any conflict nothing is changed.", s.merge)
}

func asItIs[Item any](item Item) Item { return item }

func (s *server) diff(ctx context.Context, in diffInput) ([]any, error) {
	found, err := s.Daemon.Diff(ctx, in.SandboxID, api.DiffOptions{Path: in.Path, Against: in.Against, Exclude: in.Exclude})
	budget := 2 * maxText
	return lastItems(found, func(change api.Change) api.Change {
		if _, hunks, isText := strings.Cut(change.Patch, "\n@@"); isText {
			change.Patch = clip("@@"+hunks, maxText/2)
		} else if strings.Contains(change.Patch, "\nGIT binary patch\n") {
			change.Patch = "[binary]"
		}
		if budget -= len(change.Patch); budget < 0 {
			change.Patch, change.TooLarge = "", true
		}
		return change
	}), err
}

func (s *server) merge(ctx context.Context, in mergeInput) (map[string]any, error) {
	result, err := s.Daemon.Merge(ctx, in.SandboxID, api.MergeRequest{From: in.From, Path: in.Path, Exclude: in.Exclude})
	if refusal, ok := errors.AsType[*api.Error](err); ok && refusal.Conflicts != nil {
		return map[string]any{"merged": false, "conflicts": lastItems(*refusal.Conflicts, asItIs)}, nil
	}
	return map[string]any{"merged": true, "applied": lastItems(result.Applied, asItIs)}, err
}
