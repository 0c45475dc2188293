package cli

import (
	"context"
	"errors"
	"strconv"

	"github.com/spf13/cobra"

	"github.com/forkd/forkd/bridge/api"
)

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
