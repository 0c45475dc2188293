package cli

import (
	"context"
	"errors"
	"strconv"

	"github.com/spf13/cobra"

	"github.com/forkd/forkd/bridge/api"
)

func poolCommand() *cobra.Command {
	return addJSONFlag(&cobra.Command{
		Use: "pool [TAG SIZE]", Short: "List the warm pools, or say how many children of a snapshot to keep ready",
		Args: func(_ *cobra.Command, args []string) error {
			if len(args) != 0 && len(args) != 2 {
				return errors.New("give both a tag and a size, or neither")
			}
			return nil
		},
		RunE: withDaemon(func(ctx context.Context, cmd *cobra.Command, daemon connection, args []string) error {
			if len(args) > 0 {
				size, err := strconv.Atoi(args[1])
				if err != nil {
					return usageError("the size %.40q is not a whole number", args[1])
				}
				if _, err := daemon.SetPoolSize(ctx, args[0], size); err != nil {
					return err
				}
			}
			pools, err := daemon.Pools(ctx)
			if err != nil {
				return err
			}
			return printTable(cmd, pools, "TAG SIZE READY WARNING", func(p api.Pool) []any { return []any{p.Tag, p.Size, p.Ready, p.Warning} })
		}),
	})
}
