package cli

import (
	"context"
	"fmt"
	"slices"
	"strings"

	"github.com/spf13/cobra"

	"github.com/forkd/forkd/bridge/api"
)

func e2bCommand() *cobra.Command {
	cmd := &cobra.Command{Use: "e2b", Short: "Run programs that were written for E2B"}
	cmd.AddCommand(&cobra.Command{
		Use: "env", Short: "Print the variables that point E2B's SDKs at this daemon", Args: cobra.NoArgs, Example: `  eval "$(forkd e2b env)"`,
		RunE: withDaemon(func(ctx context.Context, _ *cobra.Command, daemon connection, _ []string) error {
			snapshots, err := daemon.Snapshots(ctx)
			if err != nil {
				return err
			}
			for _, variable := range daemon.E2BEnv() {
				name, value, _ := strings.Cut(variable, "=")
				if strings.ContainsFunc(value, func(r rune) bool { return !strings.ContainsRune(plainInShell, r) }) {
					value = "'" + strings.ReplaceAll(value, "'", `'\''`) + "'"
				}
				fmt.Printf("export %s=%s\n", name, value)
			}
			if !slices.ContainsFunc(snapshots, func(s api.Snapshot) bool { return s.Tag == "base" || s.Tag == "code-interpreter-v1" }) {
				note("a template's first use takes minutes; to get that over with: forkd run --tag base -- true (or --tag code-interpreter-v1)")
			}
			return nil
		}),
	})
	return cmd
}

const plainInShell = "abcdefghijklmnopqrstuvwxyzABCDEFGHIJKLMNOPQRSTUVWXYZ0123456789_-.:/"
