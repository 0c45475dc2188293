package cli

import (
	"context"
	"fmt"
	"strings"
	"time"

	"github.com/spf13/cobra"

	"github.com/forkd/forkd/bridge/api"
)

func bindCheckpoints(cmd *cobra.Command, budget **api.Checkpoints) {
	cmd.Flags().Var(flagValue{"int", func(text string) error {
		*budget = new(api.Checkpoints)
		if (*budget).UnmarshalJSON([]byte(text)) != nil || strings.Contains(text, ".") {
			return fmt.Errorf("it is not a number from 0 to %d", api.MaxCheckpoints)
		}
		return nil
	}}, "checkpoints", "take a snapshot before each command and eval, and with =N keep that many; 0 is off")
	cmd.Flags().Lookup("checkpoints").NoOptDefVal = fmt.Sprint(api.DefaultCheckpoints)
}

func undoCommand() *cobra.Command {
	var request api.UndoRequest
	cmd := command("undo ID", "Put a sandbox back to before its last command or eval; it needs --checkpoints")
	cmd.Flags().IntVarP(&request.Steps, "steps", "n", 0, "undo this many (default 1)")
	cmd.Flags().IntVar(&request.Before, "before", 0, "go to before the step of this index in the log")
	cmd.MarkFlagsMutuallyExclusive("steps", "before")
	return changeCommand(cmd, func(ctx context.Context, daemon connection, args []string) (api.Sandbox, error) {
		return daemon.Undo(ctx, args[0], request)
	})
}

func adoptCommand() *cobra.Command {
	cmd := command("adopt ID ID", "Give the first sandbox the second's memory and disk, and kill the second")
	return changeCommand(cmd, func(ctx context.Context, daemon connection, args []string) (api.Sandbox, error) {
		return daemon.Adopt(ctx, args[0], args[1])
	})
}

func logCommand() *cobra.Command {
	cmd := command("log [ID]", "Draw the tree of what a sandbox and its forks have run, or that of all sandboxes")
	return printing(cmd, lineagesOf, func(roots []*lineage) error {
		if wantsJSON(cmd) {
			return printJSON(roots)
		}
		var drawing strings.Builder
		for _, root := range roots {
			root.draw(&drawing, "", "")
		}
		_, err := fmt.Print(drawing.String())
		return err
	})
}

func elapsed(milliseconds float64) time.Duration {
	return time.Duration(milliseconds * float64(time.Millisecond)).Round(time.Millisecond)
}

// excerpt is the start of the first line.
func excerpt(text string) string {
	const width = 72
	first, rest, _ := strings.Cut(strings.TrimSpace(text), "\n")
	if letters := []rune(first); len(letters) > width || rest != "" {
		first = string(letters[:min(len(letters), width)]) + " …"
	}
	return plainText(first, "")
}
