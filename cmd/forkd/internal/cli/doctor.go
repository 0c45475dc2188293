//go:build linux && amd64

package cli

import (
	"slices"

	"github.com/spf13/cobra"

	"github.com/forkd/forkd/cmd/forkd/internal/local"
	"github.com/forkd/forkd/core/config"
)

func doctorCommand() *cobra.Command {
	var verify, repair, smoke bool
	cmd := addJSONFlag(hostCommand("doctor", "Say what works on this host, and how to fix the rest", func(cmd *cobra.Command, cfg config.Config) error {
		var findings []local.Finding
		var err error
		if !verify && !repair {
			findings = local.Diagnose(cmd.Context(), cfg)
		} else if findings, err = local.Verify(cmd.Context(), cfg, repair); err != nil {
			return err
		}
		if smoke && !hasFailed(findings) {
			if err := local.Setup(cmd.Context(), cfg, note); err != nil {
				return err
			}
			daemon, err := connectLocal(cmd, cfg, true)
			if err != nil {
				return err
			}
			findings = append(local.Diagnose(cmd.Context(), cfg), local.Smoke(cmd.Context(), daemon.Client)...)
		}
		err = printTable(cmd, findings, "STATUS CHECK DETAIL", func(f local.Finding) []any { return []any{f.Verdict, f.Check, f.Detail} })
		if hasFailed(findings) {
			return exitError{status: exitFailure}
		}
		return err
	}))
	cmd.Flags().BoolVar(&verify, "verify", false, "check the data directory against its records and hashes instead; the daemon must be stopped")
	cmd.Flags().BoolVar(&repair, "repair", false, "--verify, and set aside what keeps the daemon from working; it erases nothing")
	cmd.Flags().BoolVar(&smoke, "smoke", false, "also set up if need be, and spawn, fork, pause and fetch from a server of its own")
	cmd.MarkFlagsMutuallyExclusive("smoke", "verify")
	cmd.MarkFlagsMutuallyExclusive("smoke", "repair")
	return cmd
}

func hasFailed(findings []local.Finding) bool {
	return slices.ContainsFunc(findings, func(f local.Finding) bool { return f.Verdict == local.Fail })
}
