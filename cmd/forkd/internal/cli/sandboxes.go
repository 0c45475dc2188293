package cli

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"maps"
	"slices"
	"strings"

	"github.com/spf13/cobra"
	"golang.org/x/sync/errgroup"

	"github.com/forkd/forkd/bridge/api"
	"github.com/forkd/forkd/bridge/client"
	"github.com/forkd/forkd/core/errdefs"
)

const parallelCalls = 8

func lsCommand() *cobra.Command {
	cmd := command("ls", "List sandboxes")
	list := bindList(cmd)
	cmd.RunE = withDaemon(func(ctx context.Context, _ *cobra.Command, daemon connection, _ []string) error {
		return list(ctx, daemon)
	})
	return addJSONFlag(cmd)
}

// bindList gives a command the flags of ls, and returns its body.
func bindList(cmd *cobra.Command) func(context.Context, connection) error {
	labels := cmd.Flags().StringArrayP("label", "l", nil, "only sandboxes with the label key=value")
	quiet := cmd.Flags().BoolP("quiet", "q", false, "print only the sandboxes' ids")
	ignoreFlags(cmd, "all,a")
	return func(ctx context.Context, daemon connection) error {
		sandboxes, err := daemon.Sandboxes(ctx, *labels...)
		if err != nil {
			return err
		} else if *quiet {
			return printNames(cmd, idsOf(sandboxes))
		}
		return printSandboxes(cmd, sandboxes)
	}
}

func printSandboxes(cmd *cobra.Command, sandboxes []api.Sandbox) error {
	columns := strings.Fields("ID SNAPSHOT STATE ISOLATION MEMORY AGE LABELS")
	hasTenants := slices.ContainsFunc(sandboxes, func(s api.Sandbox) bool { return s.Tenant != "" })
	if hasTenants {
		columns = append(columns, "TENANT")
	}
	hasNodes := slices.ContainsFunc(sandboxes, func(s api.Sandbox) bool { return s.Node != "" })
	if hasNodes {
		columns = append(columns, "NODE")
	}
	if slices.ContainsFunc(sandboxes, func(s api.Sandbox) bool { return s.State != "running" }) {
		columns = append(columns, "REASON")
	}
	return printTable(cmd, sandboxes, strings.Join(columns, " "), func(s api.Sandbox) []any {
		row := []any{s.ID, s.SnapshotTag, s.State, s.Isolation, mebibytes(s.MemoryPrivateBytes), age(s.CreatedAtUnix), formatLabels(s.Labels)}
		if hasTenants {
			row = append(row, s.Tenant)
		}
		if hasNodes {
			row = append(row, s.Node)
		}
		return append(row, shortReason(s))[:len(columns)]
	})
}

// shortReason leaves out the console, with which the reason for a failure may end.
func shortReason(s api.Sandbox) string {
	if s.Reason == nil && s.State == "paused" {
		return "it was asked to pause"
	}
	first, _, _ := strings.Cut(*cmp.Or(s.Reason, new("")), "\n")
	return first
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
		Use: "kill [ID...]", Aliases: []string{"rm"}, Short: "End sandboxes and erase their disks",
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
	ignoreFlags(cmd, "force,f")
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

// forEach goes on after a failure, and reports each.
func forEach(ids []string, call func(index int, id string) error) error {
	errs := make([]error, len(ids))
	var group errgroup.Group
	group.SetLimit(parallelCalls)
	for i, id := range ids {
		group.Go(func() error { errs[i] = call(i, id); return nil })
	}
	return errors.Join(group.Wait(), errors.Join(errs...))
}

func killAll(ctx context.Context, c *client.Client, ids []string) error {
	return forEach(ids, func(_ int, id string) error { return c.Kill(ctx, id) })
}

// discard removes a sandbox that a command made for its own use, also after Ctrl-C.
func discard(ctx context.Context, daemon connection, id string) {
	if err := daemon.Kill(context.WithoutCancel(ctx), id); err != nil && !errors.Is(err, errdefs.NotFound) {
		note("removing the sandbox: " + plainText(err.Error(), ""))
	}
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
