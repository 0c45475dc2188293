package cli

import (
	"cmp"
	"context"

	"github.com/spf13/cobra"

	"github.com/forkd/forkd/bridge/api"
)

func networkCommands() []*cobra.Command { return []*cobra.Command{denialsCommand()} }

func denialsCommand() *cobra.Command {
	return addJSONFlag(&cobra.Command{
		Use: "denials ID", Short: "List what a sandbox's network policy has refused lately", Args: cobra.ExactArgs(1),
		RunE: withDaemon(func(ctx context.Context, cmd *cobra.Command, daemon connection, args []string) error {
			denials, err := daemon.Denials(ctx, args[0])
			if err != nil {
				return err
			}
			return printTable(cmd, denials, "AGE PROTOCOL DESTINATION NAME COUNT REASON", func(d api.Denial) []any {
				return []any{age(int64(d.AtUnix)), d.Protocol, cmp.Or(d.Destination, "-"), cmp.Or(d.Name, "-"), d.Count, d.Reason}
			})
		}),
	})
}
