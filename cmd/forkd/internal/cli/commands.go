package cli

import (
	"context"
	"fmt"
	"regexp"
	"slices"
	"strings"

	"github.com/spf13/cobra"

	"github.com/forkd/forkd/bridge/client"
)

var operand = regexp.MustCompile(`--\S+ \S+|\[?[A-Z]\S*`)

// command takes the arguments that its usage line names. Those in brackets are optional.
func command(use, short string) *cobra.Command {
	most := len(slices.DeleteFunc(operand.FindAllString(use, -1), func(word string) bool { return word[0] == '-' }))
	return &cobra.Command{Use: use, Short: short, Args: func(cmd *cobra.Command, args []string) error {
		if len(args) < most-strings.Count(use, "[") || len(args) > most {
			return fmt.Errorf("the arguments do not match: %s %s", cmd.Parent().CommandPath(), use)
		}
		return nil
	}}
}

// daemonCall gets from the daemon what a command prints.
type daemonCall[Reply any] func(ctx context.Context, daemon connection, args []string) (Reply, error)

// noArgs makes a daemonCall of one of the client's methods.
func noArgs[Reply any](method func(*client.Client, context.Context) (Reply, error)) daemonCall[Reply] {
	return func(ctx context.Context, daemon connection, _ []string) (Reply, error) {
		return method(daemon.Client, ctx)
	}
}

// oneArg is noArgs for a method that takes the command's argument.
func oneArg[Reply any](method func(*client.Client, context.Context, string) (Reply, error)) daemonCall[Reply] {
	return func(ctx context.Context, daemon connection, args []string) (Reply, error) {
		return method(daemon.Client, ctx, args[0])
	}
}

// printing completes a command that makes one call, and shows the reply unless that fails.
func printing[Reply any](cmd *cobra.Command, call daemonCall[Reply], show func(Reply) error) *cobra.Command {
	cmd.RunE = withDaemon(func(ctx context.Context, _ *cobra.Command, daemon connection, args []string) error {
		reply, err := call(ctx, daemon, args)
		if err != nil {
			return err
		}
		return show(reply)
	})
	return addJSONFlag(cmd)
}

// valueCommand is printing for a reply that is shown as text.
func valueCommand[Reply any](cmd *cobra.Command, call daemonCall[Reply], text func(Reply) string) *cobra.Command {
	return printing(cmd, call, func(reply Reply) error { return printValue(cmd, reply, text(reply)) })
}

// tableCommand is printing for a list.
func tableCommand[Item any](cmd *cobra.Command, call daemonCall[[]Item], header string, row func(Item) []any) *cobra.Command {
	return printing(cmd, call, func(items []Item) error { return printTable(cmd, items, header, row) })
}

// eachCommand completes a command that does the same to each of its arguments, and prints nothing.
func eachCommand(cmd *cobra.Command, call func(*client.Client, context.Context, string) error) *cobra.Command {
	cmd.Args = cobra.MinimumNArgs(1)
	cmd.RunE = withDaemon(func(ctx context.Context, _ *cobra.Command, daemon connection, names []string) error {
		return forEach(names, func(_ int, name string) error { return call(daemon.Client, ctx, name) })
	})
	return cmd
}

// parentCommand has only subcommands. Without its Args and RunE, a misspelt verb would print the help and succeed.
func parentCommand(cmd *cobra.Command, children ...*cobra.Command) *cobra.Command {
	cmd.Args, cmd.RunE = cobra.NoArgs, func(cmd *cobra.Command, _ []string) error { return cmd.Help() }
	cmd.AddCommand(children...)
	return cmd
}

// operandAt returns what a command's usage line calls an argument, such as ID.
func operandAt(cmd *cobra.Command, index int) string {
	use, _, _ := strings.Cut(cmd.Use, "-- ")
	operands := slices.DeleteFunc(operand.FindAllString(use, -1), func(word string) bool { return word[0] == '-' })
	if len(operands) == 0 {
		return ""
	}
	name, repeats := strings.CutSuffix(strings.Trim(operands[min(index, len(operands)-1)], "[]"), "...")
	if index >= len(operands) && !repeats {
		return ""
	}
	return name
}
