package cli

import (
	"context"
	"fmt"
	"slices"

	"github.com/spf13/cobra"

	"github.com/forkd/forkd/bridge/api"
)

func dfCommand() *cobra.Command {
	cmd := command("df", "Show what takes the space in the data directory")
	return printing(cmd, func(ctx context.Context, daemon connection, _ []string) (api.DiskUsage, error) {
		return daemon.DiskUsage(ctx)
	}, func(usage api.DiskUsage) error {
		if wantsJSON(cmd) {
			return printJSON(usage)
		}
		items := slices.DeleteFunc(usage.Items, func(item api.DiskItem) bool { return item.Kind == "cache" && item.Size == api.Size{} })
		err := printTable(cmd, items, "KIND NAME SIZE SHARED", func(item api.DiskItem) []any {
			if item.Tenant != "" {
				item.Name += " (" + item.Tenant + ")"
			}
			return []any{item.Kind, item.Name, mebibytes(item.OwnBytes), mebibytes(item.SharedBytes)}
		})
		fmt.Printf("\n%s in all, of which `forkd prune` would free %s. The disk has %s left.\n", mebibytes(usage.TotalBytes), mebibytes(usage.FreeableBytes), mebibytes(usage.FreeBytes))
		return err
	})
}

func bindDryRun(cmd *cobra.Command, dryRun *bool) {
	cmd.Flags().BoolVar(dryRun, "dry-run", false, "say what would be freed, and remove nothing")
}

func freed(dryRun bool, bytes int64) string {
	if dryRun {
		return "would free " + mebibytes(bytes)
	}
	return "freed " + mebibytes(bytes)
}

func pruneCommand() *cobra.Command {
	var request api.PruneRequest
	cmd := command("prune", "Remove unused images, build steps and downloads; never a tagged snapshot, a sandbox or a volume")
	bindDryRun(cmd, &request.DryRun)
	return valueCommand(cmd, func(ctx context.Context, daemon connection, _ []string) (api.Pruned, error) {
		return daemon.Prune(ctx, request)
	}, func(pruned api.Pruned) (text string) {
		warn("prune", pruned.Warning)
		for _, item := range pruned.Items {
			text += item.Name + ": " + mebibytes(item.OwnBytes) + "\n"
		}
		return text + freed(request.DryRun, pruned.FreedBytes)
	})
}

func gcCommand() *cobra.Command {
	var request api.CollectRequest
	cmd := command("gc URL", "Remove from a store what no snapshot or stored sandbox needs")
	bindDryRun(cmd, &request.DryRun)
	return valueCommand(cmd, func(ctx context.Context, daemon connection, args []string) (none api.Collected, err error) {
		if request.Access, err = ownAccess(cmd, args[0]); err != nil {
			return none, err
		}
		request.URL = args[0]
		return daemon.Collect(ctx, request)
	}, func(collected api.Collected) string {
		warn(request.URL, collected.Warning)
		return fmt.Sprintf("%s in %d objects and %d names; %s is in use", freed(request.DryRun, collected.FreedBytes), collected.Objects, collected.Names, mebibytes(collected.KeptBytes))
	})
}
