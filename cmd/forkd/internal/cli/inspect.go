package cli

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"strings"
	"time"

	"github.com/spf13/cobra"

	"github.com/forkd/forkd/bridge/api"
	"github.com/forkd/forkd/core/base/ctxutil"
)

const followInterval = 500 * time.Millisecond

func inspectCommand() *cobra.Command {
	return printing(command("inspect ID|TAG", "Print all about a sandbox or a snapshot, as JSON"), func(ctx context.Context, daemon connection, args []string) (any, error) {
		id, tag, err := daemon.idOrTag(ctx, args[0])
		if err != nil {
			return nil, err
		} else if id != "" {
			return daemon.Sandbox(ctx, id)
		}
		return daemon.SnapshotInfo(ctx, tag)
	}, printJSON)
}

type logReader func(offset int64) (api.Log, error)

type logFlags struct {
	follow bool
	tail   int
}

func logsCommand() *cobra.Command {
	var f logFlags
	cmd := command("logs [ID]", "Print a sandbox's console, or without an id the daemon's log")
	cmd.Long = cmd.Short + ".\n\nThe console has the messages of the guest's kernel. For a program's output, see ps and attach."
	cmd.Flags().BoolVarP(&f.follow, "follow", "f", false, "go on printing, until Ctrl-C")
	cmd.Flags().IntVarP(&f.tail, "tail", "n", 0, "start with only this many of the last lines")
	cmd.RunE = func(cmd *cobra.Command, args []string) error {
		if len(args) == 0 {
			return f.printDaemonLog(cmd)
		}
		return withDaemon(func(ctx context.Context, _ *cobra.Command, daemon connection, args []string) error {
			if sandbox, err := daemon.Sandbox(ctx, args[0]); err != nil {
				return err
			} else if sandbox.Reason != nil {
				fmt.Println(plainText(*sandbox.Reason, "\n\t"))
			}
			return f.print(ctx, func(offset int64) (api.Log, error) { return daemon.Console(ctx, args[0], offset) })
		})(cmd, args)
	}
	return cmd
}

// printDaemonLog starts no daemon: the reader may want to know why the last one has ended.
func (f logFlags) printDaemonLog(cmd *cobra.Command) error {
	daemon, err := connect(cmd, false)
	if err == nil {
		return f.print(cmd.Context(), func(offset int64) (api.Log, error) { return daemon.DaemonLog(cmd.Context(), offset) })
	} else if !errors.Is(err, errNoDaemon) {
		return err
	}
	read, err := logOfLastDaemon(cmd)
	if err != nil {
		return err
	}
	return f.print(cmd.Context(), read)
}

func (f logFlags) print(ctx context.Context, read logReader) error {
	log, err := read(0)
	if lines := slices.Collect(strings.Lines(log.Text)); f.tail > 0 {
		log.Text = strings.Join(lines[max(len(lines)-f.tail, 0):], "")
	}
	for ; err == nil; log, err = read(log.Offset) {
		if _, err := fmt.Print(plainText(strings.ReplaceAll(log.Text, "\r", ""), "\n\t")); err != nil || !f.follow {
			return err
		} else if err := ctxutil.Sleep(ctx, followInterval); err != nil {
			return err
		}
	}
	return err
}
