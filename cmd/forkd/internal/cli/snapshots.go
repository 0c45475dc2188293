package cli

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"strconv"
	"strings"

	"github.com/spf13/cobra"

	"github.com/forkd/forkd/bridge/api"
	"github.com/forkd/forkd/bridge/client"
)

func imagesCommand() *cobra.Command {
	var labels []string
	cmd := command("images", "List snapshots")
	cmd.Flags().StringArrayVarP(&labels, "label", "l", nil, "only those with the label key=value")
	return tableCommand(cmd, func(ctx context.Context, daemon connection, _ []string) ([]api.Snapshot, error) {
		return daemon.SnapshotsWithSizes(ctx, labels...)
	}, "TAG STATUS HYPERVISOR VCPUS MEMORY SIZE SHARED AGE LABELS NOTE", func(s api.Snapshot) []any {
		if s.Stale {
			s.Warning = cmp.Or(s.Warning, "the next spawn remakes it for this host")
		}
		own, shared := "-", "-"
		if s.Size != nil {
			own, shared = mebibytes(s.Size.OwnBytes), mebibytes(s.Size.SharedBytes)
		}
		return []any{s.Tag, s.Status, s.Hypervisor, s.VCPUs, fmt.Sprint(s.MemoryMiB, " MiB"), own, shared, age(s.CreatedAtUnix), formatLabels(s.Labels), s.Warning}
	})
}

func snapshotInfoCommand() *cobra.Command {
	cmd := command("snapshot-info TAG", "Show a snapshot's sizes and its place in a chain")
	return valueCommand(cmd, oneArg((*client.Client).SnapshotInfo), formatDetail)
}

func formatDetail(detail api.SnapshotDetail) string {
	lines := []string{
		"tag:          " + detail.Tag,
		"memory:       " + mebibytes(detail.MemoryLogicalBytes) + ", of which " + mebibytes(detail.MemoryPhysicalBytes) + " is stored",
		"disk:         " + mebibytes(detail.DiskPhysicalBytes) + " stored",
		fmt.Sprint("device state: ", detail.VMStateBytes, " bytes"),
		fmt.Sprint("chain depth:  ", detail.ChainDepth),
		"chain:        " + strings.Join(append(detail.Ancestors, detail.Tag), " > "),
	}
	if len(detail.Dependents) > 0 {
		lines = append(lines, "dependents:   "+strings.Join(detail.Dependents, ", "))
	}
	return strings.Join(lines, "\n")
}

func snapshotCompactCommand() *cobra.Command {
	var from, to string
	cmd := command("snapshot-compact --from TAG --to TAG", "Copy a snapshot to one that has no chain")
	cmd.Flags().StringVar(&from, "from", "", "the snapshot to copy")
	cmd.Flags().StringVar(&to, "to", "", "the copy's name")
	requireFlags(cmd, "from", "to")
	return valueCommand(cmd, func(ctx context.Context, daemon connection, _ []string) (api.Snapshot, error) {
		return daemon.Compact(ctx, from, to)
	}, tagOf)
}

func rmiCommand() *cobra.Command {
	var options client.DeleteOptions
	var labels []string
	cmd := &cobra.Command{
		Use: "rmi [TAG...]", Short: "Delete snapshots; their children run on",
		Args: func(_ *cobra.Command, tags []string) error {
			if (len(labels) > 0) == (len(tags) > 0) {
				return errors.New("give either tags or --label")
			}
			return nil
		},
		RunE: withDaemon(func(ctx context.Context, cmd *cobra.Command, daemon connection, tags []string) error {
			if len(labels) > 0 {
				deleted, err := daemon.DeleteSnapshots(ctx, options, labels...)
				if err != nil {
					return err
				}
				return printNames(cmd, deleted)
			}
			var deleted []string
			var errs []error
			for _, tag := range tags {
				if err := daemon.DeleteSnapshot(ctx, tag, options); err != nil {
					errs = append(errs, err)
				} else {
					deleted = append(deleted, tag)
				}
			}
			if wantsJSON(cmd) {
				errs = append(errs, printNames(cmd, deleted))
			}
			return errors.Join(errs...)
		}),
	}
	cmd.Flags().BoolVar(&options.Cascade, "cascade", false, "delete their descendants too")
	cmd.Flags().BoolVar(&options.Force, "force", false, "delete them though they have descendants, which keep working")
	cmd.Flags().StringArrayVarP(&labels, "label", "l", nil, "all with the label key=value; their tags are printed")
	cmd.MarkFlagsMutuallyExclusive("cascade", "force")
	return addJSONFlag(cmd)
}

func tagOf(snapshot api.Snapshot) string { return snapshot.Tag }

func poolCommand() *cobra.Command {
	cmd := &cobra.Command{
		Use: "pool [TAG SIZE]", Short: "List the warm pools, or say how many children of a snapshot to keep ready",
		Args: func(_ *cobra.Command, args []string) error {
			if len(args) != 0 && len(args) != 2 {
				return errors.New("give both a tag and a size, or neither")
			}
			return nil
		},
	}
	return tableCommand(cmd, func(ctx context.Context, daemon connection, args []string) ([]api.Pool, error) {
		if len(args) > 0 {
			size, err := strconv.Atoi(args[1])
			if err != nil {
				return nil, usageError("the size %.40q is not a whole number", args[1])
			}
			if _, err := daemon.SetPoolSize(ctx, args[0], size); err != nil {
				return nil, err
			}
		}
		return daemon.Pools(ctx)
	}, "TAG SIZE READY WARNING", func(p api.Pool) []any { return []any{p.Tag, p.Size, p.Ready, p.Warning} })
}
