package cli

import (
	"cmp"

	"github.com/spf13/cobra"

	"github.com/forkd/forkd/bridge/api"
	"github.com/forkd/forkd/bridge/client"
)

func denialsCommand() *cobra.Command {
	cmd := &cobra.Command{
		Use: "denials ID", Short: "List what a sandbox's network policy has refused lately", Args: cobra.ExactArgs(1),
	}
	return tableCommand(cmd, oneArg((*client.Client).Denials), "AGE PROTOCOL DESTINATION NAME COUNT REASON", func(d api.Denial) []any {
		return []any{age(int64(d.AtUnix)), d.Protocol, cmp.Or(d.Destination, "-"), cmp.Or(d.Name, "-"), d.Count, d.Reason}
	})
}
