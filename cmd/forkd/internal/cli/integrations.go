package cli

import (
	"context"
	"fmt"
	"os"
	"slices"
	"strings"

	"github.com/pkg/browser"
	"github.com/spf13/cobra"

	"github.com/forkd/forkd/bridge/api"
	"github.com/forkd/forkd/bridge/mcp"
)

func e2bCommand() *cobra.Command {
	cmd := &cobra.Command{Use: "e2b", Short: "Run programs that were written for E2B"}
	cmd.AddCommand(&cobra.Command{
		Use: "env", Short: "Print the variables that point E2B's SDKs at this daemon", Args: cobra.NoArgs,
		RunE: withDaemon(func(ctx context.Context, _ *cobra.Command, daemon connection, _ []string) error {
			snapshots, err := daemon.Snapshots(ctx)
			if err != nil {
				return err
			}
			for _, variable := range daemon.E2BEnv() {
				name, value, _ := strings.Cut(variable, "=")
				fmt.Printf("export %s=%s\n", name, quoteForShell(value))
			}
			if !slices.ContainsFunc(snapshots, func(s api.Snapshot) bool { return s.Tag == "base" || s.Tag == "code-interpreter-v1" }) {
				note("a template's first use takes minutes; to get that over with: forkd run base -- true (or code-interpreter-v1)")
			}
			return nil
		}),
	})
	return cmd
}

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
