package cli

import (
	"context"
	"fmt"
	"strings"

	"github.com/spf13/cobra"

	"github.com/forkd/forkd/bridge/api"
)

func outboxCommand() *cobra.Command {
	var request api.ReleaseRequest
	var release bool
	cmd := command("outbox ID", "List the actions that a sandbox has queued or released, or release them")
	cmd.Flags().BoolVar(&release, "release", false, "carry out those that are queued")
	cmd.Flags().StringArrayVar(&request.Resend, "resend", nil, "send the released item of this key again")
	cmd.MarkFlagsMutuallyExclusive("release", "resend")
	return printing(cmd, func(ctx context.Context, daemon connection, args []string) ([]api.OutboxItem, error) {
		if release || len(request.Resend) > 0 {
			return daemon.ReleaseOutbox(ctx, args[0], request)
		}
		return daemon.Outbox(ctx, args[0])
	}, func(items []api.OutboxItem) error { return printOutbox(cmd, items) })
}

func printOutbox(cmd *cobra.Command, items []api.OutboxItem) error {
	return printTable(cmd, items, "KEY OUTCOME ACTION ANSWER", func(item api.OutboxItem) []any {
		answer := "-"
		if item.Status != nil {
			answer = fmt.Sprint(*item.Status)
		} else if item.Error != nil {
			answer = *item.Error
		}
		return []any{item.Key, item.Outcome, strings.TrimSpace(item.Method + " " + item.URL + string(item.Message)), answer}
	})
}
