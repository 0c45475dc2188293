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
	var operands []string
	words := strings.Fields(cmd.Use)[1:]
	for i, word := range words {
		if word == "--" {
			break
		} else if word != "[flags]" && !strings.HasPrefix(word, "--") && (i == 0 || !strings.HasPrefix(words[i-1], "--")) {
			operands = append(operands, strings.Trim(word, "[]"))
		}
	}
	if cmd.ValidArgsFunction == nil && len(operands) > 0 {
		cmd.ValidArgsFunction = func(cmd *cobra.Command, args []string, _ string) ([]string, cobra.ShellCompDirective) {
			operand, repeats := strings.CutSuffix(operands[min(len(args), len(operands)-1)], "...")
			if (len(args) >= len(operands) && !repeats) || (operand != "ID" && operand != "TAG") {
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
	if operand == "ID" {
		sandboxes, _ := daemon.Sandboxes(cmd.Context())
		names = idsOf(sandboxes)
	} else {
		snapshots, _ := daemon.Snapshots(cmd.Context())
		for _, snapshot := range snapshots {
			names = append(names, snapshot.Tag)
		}
	}
	return names
}
