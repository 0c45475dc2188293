package cli

import (
	"context"
	"fmt"
	"slices"
	"strings"

	"github.com/spf13/cobra"

	"github.com/forkd/forkd/bridge/api"
	"github.com/forkd/forkd/bridge/client"
)

func nodesCommand() *cobra.Command {
	cmd := command("nodes", "List a cluster's nodes")
	return tableCommand(cmd, noArgs((*client.Client).Nodes), "NAME STATE RUNNING ROOM CACHED ADDRESS CPU", func(n api.Node) []any {
		capacity := "any"
		if n.FreeSandboxes != nil {
			capacity = fmt.Sprint(*n.FreeSandboxes)
		}
		return []any{n.Name, n.State, n.Running, capacity, n.Cached, n.Address, n.CPU}
	})
}

func drainCommand() *cobra.Command {
	var request api.DrainRequest
	cmd := command("drain", "Hand the sandboxes of the node that answers to other nodes, and print their ids")
	cmd.Flags().BoolVar(&request.IfCordoned, "if-cordoned", false, "do nothing unless Kubernetes has cordoned the node")
	return valueCommand(cmd, func(ctx context.Context, daemon connection, _ []string) (api.DrainResult, error) {
		drained, err := daemon.Drain(ctx, request)
		if len(drained.Stayed) > 0 {
			note("these cannot move, and stay here: " + strings.Join(drained.Stayed, ", "))
		}
		return drained, err
	}, func(drained api.DrainResult) string {
		return strings.Join(slices.Sorted(slices.Values(drained.Moved)), "\n")
	})
}
