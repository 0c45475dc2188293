package cli

import (
	"context"
	"fmt"
	"os"

	"github.com/pkg/browser"
	"github.com/spf13/cobra"
)

func uiCommand() *cobra.Command {
	var printOnly bool
	cmd := &cobra.Command{
		Use: "ui", Short: "Open the dashboard in a browser, signed in", Args: cobra.NoArgs,
		RunE: withDaemon(func(ctx context.Context, _ *cobra.Command, daemon connection, _ []string) error {
			link, err := daemon.DashboardURL(ctx)
			if err != nil {
				return err
			}
			fmt.Println(link)
			if browser.Stdout = os.Stderr; !printOnly && browser.OpenURL(link) != nil {
				note("no browser could be started: open the link, which works once, within 5 minutes")
			}
			return nil
		}),
	}
	cmd.Flags().BoolVar(&printOnly, "no-browser", false, "only print the link")
	return cmd
}
