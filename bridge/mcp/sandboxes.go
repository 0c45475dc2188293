package mcp

import (
	"cmp"
	"context"

	"github.com/forkd/forkd/bridge/api"
)

// Children are the options of a spawn and of a fork.
type Children struct {
	N              *int              `json:"n,omitempty" jsonschema:"How many. Default 1"`
	Env            map[string]string `json:"env,omitempty"`
	Labels         map[string]string `json:"labels,omitempty"`
	TTLSecs        *float64          `json:"ttl_secs,omitempty" jsonschema:"Kill them after this long"`
	MemoryLimitMiB *int64            `json:"memory_limit_mib,omitempty"`
	Checkpoints    *bool             `json:"checkpoints,omitempty" jsonschema:"Take a snapshot before each command and eval, for undo"`
	Allow          []string          `json:"allow,omitempty" jsonschema:"The only hosts that they may reach. An empty list is offline"`
}

func (c Children) options() api.ChildOptions {
	options := api.ChildOptions{N: c.N, Env: c.Env, Labels: c.Labels, TTLSecs: c.TTLSecs, MemoryLimitMiB: c.MemoryLimitMiB}
	if c.Checkpoints != nil {
		if options.Checkpoints = new(api.Checkpoints); *c.Checkpoints {
			*options.Checkpoints = api.DefaultCheckpoints
		}
	}
	if c.Allow != nil {
		options.Network = &api.Network{Allow: c.Allow}
	}
	return options
}

type spawnInput struct {
	SnapshotTag string `json:"snapshot_tag,omitempty" jsonschema:"Default: Debian with Python and numpy"`
	Children
	PerChildNetns bool `json:"per_child_netns,omitempty" jsonschema:"No effect"`
	Prewarm       bool `json:"prewarm,omitempty" jsonschema:"No effect"`
	LiveFork      bool `json:"live_fork,omitempty" jsonschema:"No effect"`
}

type forkInput struct {
	Target
	Children
	At int `json:"at,omitempty" jsonschema:"An index from get_history, to copy the sandbox as it was before that step"`
}

type branchInput struct {
	Target
	Tag         *string `json:"tag,omitempty"`
	Mode        *string `json:"mode,omitempty" jsonschema:"diff (the default), full or live"`
	Wait        *bool   `json:"wait,omitempty"`
	Diff        bool    `json:"diff,omitempty" jsonschema:"No effect"`
	MeasureDiff bool    `json:"measure_diff,omitempty" jsonschema:"No effect"`
}

type snapshotInput struct {
	Tag          string   `json:"tag"`
	From         string   `json:"from,omitempty" jsonschema:"A snapshot to build on"`
	Image        string   `json:"image,omitempty" jsonschema:"An OCI image to build on"`
	Packages     []string `json:"packages,omitempty" jsonschema:"Debian packages"`
	Run          []string `json:"run,omitempty" jsonschema:"Shell commands"`
	Warm         string   `json:"warm,omitempty" jsonschema:"Python to run in the interpreter, such as imports"`
	MemoryMiB    *int64   `json:"memory_mib,omitempty"`
	Kernel       string   `json:"kernel,omitempty"`
	Rootfs       string   `json:"rootfs,omitempty"`
	RW           bool     `json:"rw,omitempty" jsonschema:"No effect"`
	Tap          *string  `json:"tap,omitempty" jsonschema:"No effect"`
	BootWaitSecs *int     `json:"boot_wait_secs,omitempty" jsonschema:"No effect"`
}

// brief is what a model needs of a sandbox in a list.
type brief struct {
	ID            string            `json:"id"`
	SnapshotTag   string            `json:"snapshot_tag"`
	State         string            `json:"state"`
	CreatedAtUnix int64             `json:"created_at_unix"`
	GuestAddr     string            `json:"guest_addr"`
	ForkedFrom    *string           `json:"forked_from,omitempty"`
	Labels        map[string]string `json:"labels,omitempty"`
}

func briefOf(s api.Sandbox) brief {
	return brief{s.ID, s.SnapshotTag, s.State, s.CreatedAtUnix, s.GuestAddr, s.ForkedFrom, s.Labels}
}

func briefs(sandboxes []api.Sandbox, err error) ([]any, error) {
	return lastItems(sandboxes, briefOf), err
}

func orZero[T any](given *T) T { return *cmp.Or(given, new(T)) }

func (s *server) sandboxTools() {
	tool(s, "list_snapshots", reads, "List the snapshots that sandboxes can start from.", func(ctx context.Context, _ struct{}) ([]any, error) {
		snapshots, err := s.Daemon.Snapshots(ctx)
		return lastItems(snapshots, func(each api.Snapshot) map[string]any {
			return map[string]any{"tag": each.Tag, "status": each.Status, "created_at_unix": each.CreatedAtUnix, "dir": each.Dir}
		}), err
	})
	tool(s, "create_snapshot", adds, "Build a snapshot with packages installed and code loaded. It can take minutes.",
		func(ctx context.Context, in snapshotInput) (api.Snapshot, error) {
			return s.Daemon.CreateSnapshot(ctx, api.SnapshotRequest{
				Tag: in.Tag, From: in.From, Image: in.Image, Packages: in.Packages, Run: in.Run, Warm: in.Warm, MemoryMiB: in.MemoryMiB, Kernel: in.Kernel, RootFS: in.Rootfs,
			})
		})
	tool(s, "spawn_sandboxes", adds, "Start sandboxes from a snapshot. They run until they are killed.", func(ctx context.Context, in spawnInput) ([]any, error) {
		return briefs(s.Spawn(ctx, api.SpawnRequest{SnapshotTag: cmp.Or(in.SnapshotTag, s.DefaultTag), ChildOptions: in.options()}))
	})
	tool(s, "fork_sandbox", adds, "Start copies of a sandbox as it is now, with its files, processes and variables.",
		func(ctx context.Context, in forkInput) ([]any, error) {
			return briefs(s.Daemon.ForkAt(ctx, in.SandboxID, in.At, in.options()))
		})
	tool(s, "list_sandboxes", reads, "List the sandboxes.", func(ctx context.Context, _ struct{}) ([]any, error) {
		return briefs(s.Daemon.Sandboxes(ctx))
	})
	tool(s, "get_sandbox", reads, "Describe a sandbox: its state, limits and network policy.", func(ctx context.Context, in Target) (api.Sandbox, error) {
		sandbox, err := s.Daemon.Sandbox(ctx, in.SandboxID)
		clipAll(sandbox.Reason)
		return sandbox, err
	})
	tool(s, "ping_sandbox", reads, "Ask a sandbox whether it is there.", func(ctx context.Context, in Target) (api.Pong, error) {
		return s.Daemon.Ping(ctx, in.SandboxID)
	})
	tool(s, "branch_sandbox", adds, "Save a sandbox as a snapshot, which outlives it. It runs on.", func(ctx context.Context, in branchInput) (api.Snapshot, error) {
		return s.Daemon.Branch(ctx, in.SandboxID, api.BranchRequest{Tag: orZero(in.Tag), Mode: orZero(in.Mode), Wait: in.Wait})
	})
	tool(s, "kill_sandbox", changes, "End a sandbox and erase its disk.", func(ctx context.Context, in Target) (map[string]any, error) {
		return map[string]any{"id": in.SandboxID, "killed": true}, s.Daemon.Kill(ctx, in.SandboxID)
	})
}
