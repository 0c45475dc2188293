package cli

import (
	"context"

	"github.com/spf13/cobra"

	"github.com/forkd/forkd/bridge/api"
	"github.com/forkd/forkd/bridge/mcp"
)

func mcpCommand() *cobra.Command {
	return &cobra.Command{
		Use: "mcp", Short: "Serve the Model Context Protocol on standard input and output", Args: cobra.NoArgs,
		RunE: withDaemon(func(ctx context.Context, _ *cobra.Command, daemon connection, _ []string) error {
			return mcp.Serve(ctx, mcp.Options{
				Daemon: daemon.Client, DefaultTag: startingTag(""),
				Spawn: func(ctx context.Context, request api.SpawnRequest) ([]api.Sandbox, error) {
					return usingSnapshot(ctx, daemon, request.SnapshotTag, func() ([]api.Sandbox, error) { return daemon.Spawn(ctx, request) })
				},
			})
		}),
	}
}
