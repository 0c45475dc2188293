package cli

import (
	"slices"
	"strings"

	"github.com/spf13/cobra"
)

// completeNames makes the shell offer ids and tags wherever a command's usage line has ID or TAG.
func completeNames(cmd *cobra.Command) {
	for _, child := range cmd.Commands() {
		completeNames(child)
	}
	if cmd.ValidArgsFunction == nil && operandAt(cmd, 0) != "" {
		cmd.ValidArgsFunction = func(cmd *cobra.Command, args []string, _ string) ([]string, cobra.ShellCompDirective) {
			operand := operandAt(cmd, len(args))
			if operand != "ID" && operand != "TAG" && operand != "ID|TAG" {
				return nil, cobra.ShellCompDirectiveDefault
			}
			return slices.DeleteFunc(knownNames(cmd, operand), func(name string) bool { return slices.Contains(args, name) }), cobra.ShellCompDirectiveNoFileComp
		}
	}
	for _, name := range []string{"tag", "from"} {
		if cmd.Flags().Lookup(name) != nil {
			_ = cmd.RegisterFlagCompletionFunc(name, func(cmd *cobra.Command, _ []string, _ string) ([]string, cobra.ShellCompDirective) {
				return knownNames(cmd, "TAG"), cobra.ShellCompDirectiveNoFileComp
			})
		}
	}
}

// knownNames never starts a daemon, and has no way to report a failure.
func knownNames(cmd *cobra.Command, operand string) (names []string) {
	daemon, err := connect(cmd, false)
	if err != nil {
		return nil
	}
	if strings.Contains(operand, "ID") {
		sandboxes, _ := daemon.Sandboxes(cmd.Context())
		names = idsOf(sandboxes)
	}
	if strings.Contains(operand, "TAG") {
		snapshots, _ := daemon.Snapshots(cmd.Context())
		for _, snapshot := range snapshots {
			names = append(names, snapshot.Tag)
		}
	}
	return names
}
