package cli

import (
	"context"
	"encoding/json"
	"fmt"
	"os"
	"strings"

	"github.com/spf13/cobra"

	"github.com/forkd/forkd/bridge/api"
)

func psCommand() *cobra.Command {
	cmd := command("ps [ID]", "List a sandbox's processes, or without an id the sandboxes")
	list := bindList(cmd)
	cmd.RunE = withDaemon(func(ctx context.Context, _ *cobra.Command, daemon connection, args []string) error {
		if len(args) == 0 {
			return list(ctx, daemon)
		}
		processes, err := daemon.Processes(ctx, args[0])
		if err != nil {
			return err
		}
		return printTable(cmd, processes, "PROCESS PID KIND STATE AGE COMMAND", func(p api.Process) []any {
			state := "running"
			if p.Exit != nil {
				state = fmt.Sprint("exited ", p.Exit.ExitCode)
			}
			return []any{p.ID, p.Pid, p.Kind, state, age(int64(p.StartedAtUnix)), fmt.Sprintf("%.80s", strings.Join(p.Args, " "))}
		})
	})
	return addJSONFlag(cmd)
}

func attachCommand() *cobra.Command {
	var stdin, kill bool
	cmd := &cobra.Command{
		Use: "attach ID PROCESS", Short: "Show a process's output until it ends; Ctrl-C leaves it running", Args: cobra.ExactArgs(2),
		RunE: withDaemon(func(ctx context.Context, _ *cobra.Command, daemon connection, args []string) error {
			process, err := daemon.Process(ctx, args[0], args[1])
			if err == nil && kill {
				err = process.Kill(ctx)
			}
			if err != nil {
				return err
			}
			exit, err := attach(ctx, process, stdin)
			if err != nil {
				return err
			}
			return passOnExit(exit)
		}),
	}
	cmd.Flags().BoolVarP(&stdin, "stdin", "i", false, "pass on standard input")
	cmd.Flags().BoolVar(&kill, "kill", false, "end it first, with all that it started")
	return cmd
}

func eventsCommand() *cobra.Command {
	return addJSONFlag(&cobra.Command{
		Use: "events", Short: "Print sandboxes and snapshots as they come, change and go", Args: cobra.NoArgs,
		RunE: withDaemon(func(ctx context.Context, cmd *cobra.Command, daemon connection, _ []string) error {
			return daemon.Events(ctx, func(event api.Event) error {
				if wantsJSON(cmd) {
					return json.NewEncoder(os.Stdout).Encode(event)
				}
				line := event.Type + " " + event.ID + event.Tag
				if event.Sandbox != nil {
					line += " " + event.Sandbox.State
				}
				return printValue(cmd, event, strings.TrimSpace(line))
			})
		}),
	})
}
