package cli

import (
	"cmp"
	"context"

	"github.com/spf13/cobra"

	"github.com/forkd/forkd/bridge/api"
)

func workspaceCommand() *cobra.Command {
	cmd := &cobra.Command{
		Use: "workspace", Short: "Keep a sandbox under a name, put it away and bring it back",
	}
	suspend := onWorkspace("suspend NAME", "Save its sandbox and kill that, and print the saved tag",
		func(ctx context.Context, daemon connection, name string) (api.Workspace, error) {
			return daemon.SuspendWorkspace(ctx, name)
		})
	ignoreFlags(suspend, "diff")
	resume := onWorkspace("resume NAME", "Start a sandbox from what was saved, and print its id",
		func(ctx context.Context, daemon connection, name string) (api.Workspace, error) {
			return daemon.ResumeWorkspace(ctx, name)
		})
	return parentCommand(cmd, workspaceCreateCommand(), suspend, resume, workspaceListCommand(), workspaceDeleteCommand())
}

// onWorkspace makes a command that prints where the workspace then is: in a sandbox, or in a snapshot.
func onWorkspace(use, short string, call func(ctx context.Context, daemon connection, name string) (api.Workspace, error)) *cobra.Command {
	cmd := &cobra.Command{
		Use: use, Short: short, Args: cobra.ExactArgs(1),
	}
	return valueCommand(cmd, func(ctx context.Context, daemon connection, args []string) (api.Workspace, error) {
		return call(ctx, daemon, args[0])
	}, func(w api.Workspace) string { return cmp.Or(w.LiveSandboxID, w.CurrentStateTag) })
}

func workspaceCreateCommand() *cobra.Command {
	var tag string
	var memoryLimit int64
	cmd := onWorkspace("create NAME", "Start a sandbox under a name, and print its id",
		func(ctx context.Context, daemon connection, name string) (api.Workspace, error) {
			request := api.WorkspaceRequest{Name: name, SnapshotTag: startingTag(tag), MemoryLimitMiB: unlessZero(memoryLimit)}
			return usingSnapshot(ctx, daemon, request.SnapshotTag, func() (api.Workspace, error) { return daemon.CreateWorkspace(ctx, request) })
		})
	cmd.Flags().StringVar(&tag, "snapshot", "", startingTagUsage)
	bindMemoryLimit(cmd, &memoryLimit)
	ignoreFlags(cmd, "per-child-netns")
	return cmd
}

func workspaceListCommand() *cobra.Command {
	cmd := &cobra.Command{
		Use: "list", Aliases: []string{"ls"}, Short: "List workspaces", Args: cobra.NoArgs,
	}
	return tableCommand(cmd, func(ctx context.Context, daemon connection, _ []string) ([]api.Workspace, error) {
		return daemon.Workspaces(ctx)
	}, "NAME STATUS SNAPSHOT SANDBOX SAVED AGE", func(w api.Workspace) []any {
		return []any{w.Name, w.Status, w.SourceSnapshotTag, cmp.Or(w.LiveSandboxID, "-"), cmp.Or(w.CurrentStateTag, "-"), age(w.CreatedAtUnix)}
	})
}

func workspaceDeleteCommand() *cobra.Command {
	return &cobra.Command{
		Use: "delete NAME...", Short: "Delete workspaces, with their sandboxes and what was saved", Args: cobra.MinimumNArgs(1),
		RunE: withDaemon(func(ctx context.Context, _ *cobra.Command, daemon connection, names []string) error {
			return forEach(names, func(_ int, name string) error { return daemon.DeleteWorkspace(ctx, name) })
		}),
	}
}
