package cli

import (
	"cmp"
	"context"

	"github.com/spf13/cobra"

	"github.com/forkd/forkd/bridge/api"
	"github.com/forkd/forkd/bridge/client"
)

func workspaceCommand() *cobra.Command {
	cmd := &cobra.Command{
		Use: "workspace", Short: "Keep a sandbox under a name, put it away and bring it back",
	}
	suspend := onWorkspace("suspend NAME", "Save its sandbox and kill that, and print the saved tag", oneArg((*client.Client).SuspendWorkspace))
	ignoreFlags(suspend, "diff")
	resume := onWorkspace("resume NAME", "Start a sandbox from what was saved, and print its id", oneArg((*client.Client).ResumeWorkspace))
	remove := eachCommand(&cobra.Command{Use: "delete NAME...", Short: "Delete workspaces, with their sandboxes and what was saved"}, (*client.Client).DeleteWorkspace)
	return parentCommand(cmd, workspaceCreateCommand(), suspend, resume, workspaceListCommand(), remove)
}

// onWorkspace makes a command that prints where the workspace then is: in a sandbox, or in a snapshot.
func onWorkspace(use, short string, call daemonCall[api.Workspace]) *cobra.Command {
	cmd := &cobra.Command{
		Use: use, Short: short, Args: cobra.ExactArgs(1),
	}
	return valueCommand(cmd, call, func(w api.Workspace) string { return cmp.Or(w.LiveSandboxID, w.CurrentStateTag) })
}

func workspaceCreateCommand() *cobra.Command {
	var tag string
	var memoryLimit int64
	cmd := onWorkspace("create NAME", "Start a sandbox under a name, and print its id",
		func(ctx context.Context, daemon connection, args []string) (api.Workspace, error) {
			request := api.WorkspaceRequest{Name: args[0], SnapshotTag: startingTag(tag), MemoryLimitMiB: unlessZero(memoryLimit)}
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
	return tableCommand(cmd, noArgs((*client.Client).Workspaces), "NAME STATUS SNAPSHOT SANDBOX SAVED AGE", func(w api.Workspace) []any {
		return []any{w.Name, w.Status, w.SourceSnapshotTag, cmp.Or(w.LiveSandboxID, "-"), cmp.Or(w.CurrentStateTag, "-"), age(w.CreatedAtUnix)}
	})
}
