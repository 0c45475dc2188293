package cli

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"maps"
	"os"
	"slices"
	"strings"

	"github.com/spf13/cobra"
	"golang.org/x/sync/errgroup"

	"github.com/forkd/forkd/bridge/api"
	"github.com/forkd/forkd/bridge/client"
	"github.com/forkd/forkd/cmd/forkd/internal/local"
	"github.com/forkd/forkd/core/label"
	"github.com/forkd/forkd/core/snapshot"
)

const parallelKills = 8

// spawnFlags are shared by the commands that start sandboxes.
type spawnFlags struct {
	tag         string
	env, labels []string
	cold        bool
	memoryLimit int64
}

func (f *spawnFlags) bind(cmd *cobra.Command) {
	flags := cmd.Flags()
	flags.StringVar(&f.tag, "tag", "", "snapshot to start from (FORKD_TAG, default "+snapshot.DefaultTag+")")
	flags.StringArrayVarP(&f.env, "env", "e", nil, "set NAME=value, or pass on NAME from here")
	flags.StringArrayVarP(&f.labels, "label", "l", nil, "add the label key=value")
	flags.BoolVar(&f.cold, "cold", false, "boot from the snapshot's disk instead of restoring it")
	flags.Int64Var(&f.memoryLimit, "memory-limit-mib", 0, "refused: it cannot be enforced")
	_ = flags.MarkHidden("memory-limit-mib")
	ignoreFlags(cmd, "per-child-netns", "live-fork", "hugepages", "prewarm")
}

func (f *spawnFlags) spawn(ctx context.Context, daemon connection, count int) ([]api.Sandbox, error) {
	env, envErr := parseEnv(f.env)
	labels, labelsErr := label.Parse(f.labels)
	if err := errors.Join(envErr, labelsErr); err != nil {
		return nil, exitError{exitUsage, err}
	}
	request := api.SpawnRequest{
		SnapshotTag:  cmp.Or(f.tag, os.Getenv("FORKD_TAG"), snapshot.DefaultTag),
		ChildOptions: api.ChildOptions{N: &count, Env: env, Labels: labels, Cold: f.cold, MemoryLimitMiB: unlessZero(f.memoryLimit)},
	}
	if request.SnapshotTag != snapshot.DefaultTag {
		return daemon.Spawn(ctx, request)
	}
	return firstUse(ctx, daemon, local.Setup, func() ([]api.Sandbox, error) { return daemon.Spawn(ctx, request) })
}

func forkCommand() *cobra.Command {
	var flags spawnFlags
	var count int
	cmd := &cobra.Command{
		Use: "fork", Aliases: []string{"spawn"}, Args: cobra.NoArgs,
		Short:   "Start children of a snapshot, and print their ids",
		Example: "  forkd fork -n 10",
		RunE: withDaemon(func(ctx context.Context, cmd *cobra.Command, daemon connection, _ []string) error {
			children, err := flags.spawn(ctx, daemon, count)
			if err != nil {
				return err
			}
			return printValue(cmd, children, strings.Join(idsOf(children), "\n"))
		}),
	}
	flags.bind(cmd)
	cmd.Flags().IntVarP(&count, "n", "n", 1, "how many")
	ignoreValues(cmd, "settle-secs")
	return addJSONFlag(cmd)
}

func lsCommand() *cobra.Command {
	var labels []string
	cmd := &cobra.Command{
		Use: "ls", Short: "List sandboxes", Args: cobra.NoArgs,
		RunE: withDaemon(func(ctx context.Context, cmd *cobra.Command, daemon connection, _ []string) error {
			sandboxes, err := daemon.Sandboxes(ctx, labels...)
			if err != nil {
				return err
			}
			return printTable(cmd, sandboxes, "ID SNAPSHOT STATE ISOLATION MEMORY AGE LABELS", func(s api.Sandbox) []any {
				return []any{s.ID, s.SnapshotTag, s.State, s.Isolation, mebibytes(s.MemoryPrivateBytes), age(s.CreatedAtUnix), formatLabels(s.Labels)}
			})
		}),
	}
	cmd.Flags().StringArrayVarP(&labels, "label", "l", nil, "only those with the label key=value")
	return addJSONFlag(cmd)
}

func formatLabels(labels map[string]string) string {
	var pairs []string
	for _, key := range slices.Sorted(maps.Keys(labels)) {
		pairs = append(pairs, key+"="+labels[key])
	}
	return strings.Join(pairs, ",")
}

func killCommand() *cobra.Command {
	var all bool
	var tag string
	var labels []string
	cmd := &cobra.Command{
		Use: "kill [ID...]", Short: "End sandboxes and erase their disks",
		Args: func(_ *cobra.Command, ids []string) error {
			if selects := all || tag != "" || len(labels) > 0; selects == (len(ids) > 0) {
				return errors.New("give either ids, or one of --all, --tag and --label")
			}
			return nil
		},
		RunE: withDaemon(func(ctx context.Context, _ *cobra.Command, daemon connection, ids []string) error {
			if len(ids) == 0 {
				sandboxes, err := daemon.Sandboxes(ctx, labels...)
				if err != nil {
					return err
				}
				ids = idsOf(slices.DeleteFunc(sandboxes, func(s api.Sandbox) bool { return tag != "" && s.SnapshotTag != tag }))
			}
			return killAll(ctx, daemon.Client, ids)
		}),
	}
	cmd.Flags().BoolVar(&all, "all", false, "all of them")
	cmd.Flags().StringVar(&tag, "tag", "", "all children of this snapshot")
	cmd.Flags().StringArrayVarP(&labels, "label", "l", nil, "all with the label key=value")
	return cmd
}

func idsOf(sandboxes []api.Sandbox) []string {
	ids := make([]string, len(sandboxes))
	for i, sandbox := range sandboxes {
		ids[i] = sandbox.ID
	}
	return ids
}

// killAll goes on after a failure, and reports each.
func killAll(ctx context.Context, c *client.Client, ids []string) error {
	errs := make([]error, len(ids))
	var group errgroup.Group
	group.SetLimit(parallelKills)
	for i, id := range ids {
		group.Go(func() error { errs[i] = c.Kill(ctx, id); return nil })
	}
	return errors.Join(group.Wait(), errors.Join(errs...))
}

func pingCommand() *cobra.Command {
	cmd := &cobra.Command{Use: "ping ID", Short: "Ask a sandbox whether it is there"}
	return addJSONFlag(onSandbox(cmd, cobra.NoArgs, func(ctx context.Context, daemon connection, id string, _ []string) error {
		pong, err := daemon.Ping(ctx, id)
		if err != nil {
			return err
		}
		return printValue(cmd, pong, fmt.Sprintf("%s answers (numpy %s)", id, pong.NumpyVersion))
	}))
}
