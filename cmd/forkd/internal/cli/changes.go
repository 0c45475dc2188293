package cli

import (
	"context"
	"errors"
	"fmt"
	"os"

	"github.com/spf13/cobra"

	"github.com/forkd/forkd/bridge/api"
)

const excludeUsage = "skip what matches this pattern, as in .gitignore; repeat it for each"

func diffCommand() *cobra.Command {
	var options api.DiffOptions
	var namesOnly bool
	cmd := &cobra.Command{
		Use: "diff ID [DIR]", Short: "Print what a sandbox has changed on its disk, as a patch", Args: cobra.RangeArgs(1, 2),
	}
	cmd.Flags().StringVar(&options.Against, "against", "", "a sandbox's id or a tag (default: where it was spawned or forked)")
	cmd.Flags().StringArrayVar(&options.Exclude, "exclude", nil, excludeUsage)
	cmd.Flags().BoolVar(&namesOnly, "name-status", false, "list the files, with no patches")
	return printing(cmd, func(ctx context.Context, daemon connection, args []string) ([]api.Change, error) {
		options.Path = append(args, "")[1]
		id, tag, err := daemon.idOrTag(ctx, options.Against)
		if options.Against = id + tag; err != nil {
			return nil, err
		}
		return daemon.Diff(ctx, args[0], options)
	}, func(changes []api.Change) error {
		if namesOnly || wantsJSON(cmd) {
			return printChanges(cmd, changes)
		}
		return printPatches(changes)
	})
}

func printChanges(cmd *cobra.Command, changes []api.Change) error {
	return printTable(cmd, changes, "CHANGE PATH", func(change api.Change) []any { return []any{change.Change, change.Path} })
}

// printPatches is exact for a pipe, and gives a terminal no control characters.
func printPatches(changes []api.Change) (incomplete error) {
	for _, change := range changes {
		if isTerminal(os.Stdout) {
			change.Patch = plainText(change.Patch, "\n\t")
		}
		if _, err := fmt.Print(change.Patch); err != nil {
			return err
		} else if change.TooLarge {
			incomplete = errors.Join(incomplete, fmt.Errorf("%s is left out for its size: copy it with forkd cp, or --exclude it", change.Path))
		}
	}
	return incomplete
}

func mergeCommand() *cobra.Command {
	var request api.MergeRequest
	cmd := &cobra.Command{
		Use: "merge ID ID [DIR]", Short: "Make in the first sandbox the changes that the second has made: all or none", Args: cobra.RangeArgs(2, 3),
		RunE: withDaemon(func(ctx context.Context, cmd *cobra.Command, daemon connection, args []string) error {
			request.From, request.Path = args[1], append(args, "")[2]
			result, err := daemon.Merge(ctx, args[0], request)
			if refusal, ok := errors.AsType[*api.Error](err); ok && refusal.Conflicts != nil {
				return errors.Join(err, printTable(cmd, *refusal.Conflicts, "CONFLICT REASON", func(c api.Conflict) []any { return []any{c.Path, c.Reason} }))
			} else if err != nil {
				return err
			}
			return printChanges(cmd, result.Applied)
		}),
	}
	cmd.Flags().StringArrayVar(&request.Exclude, "exclude", nil, excludeUsage)
	return addJSONFlag(cmd)
}
