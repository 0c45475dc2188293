package cli

import (
	"context"

	"github.com/spf13/cobra"
)

// daemonCall gets from the daemon what a command prints.
type daemonCall[Reply any] func(ctx context.Context, daemon connection, args []string) (Reply, error)

// printing completes a command that makes one call, and shows the reply unless that fails.
func printing[Reply any](cmd *cobra.Command, call daemonCall[Reply], show func(Reply) error) *cobra.Command {
	cmd.RunE = withDaemon(func(ctx context.Context, _ *cobra.Command, daemon connection, args []string) error {
		reply, err := call(ctx, daemon, args)
		if err != nil {
			return err
		}
		return show(reply)
	})
	return addJSONFlag(cmd)
}

// valueCommand is printing for a reply that is shown as text.
func valueCommand[Reply any](cmd *cobra.Command, call daemonCall[Reply], text func(Reply) string) *cobra.Command {
	return printing(cmd, call, func(reply Reply) error { return printValue(cmd, reply, text(reply)) })
}

// tableCommand is printing for a list.
func tableCommand[Item any](cmd *cobra.Command, call daemonCall[[]Item], header string, row func(Item) []any) *cobra.Command {
	return printing(cmd, call, func(items []Item) error { return printTable(cmd, items, header, row) })
}

// parentCommand has only subcommands. Without its Args and RunE, a misspelt verb would print the help and succeed.
func parentCommand(cmd *cobra.Command, children ...*cobra.Command) *cobra.Command {
	cmd.Args, cmd.RunE = cobra.NoArgs, func(cmd *cobra.Command, _ []string) error { return cmd.Help() }
	cmd.AddCommand(children...)
	return cmd
}
