package cli

import (
	"context"
	"fmt"
	"io"
	"os"

	"github.com/spf13/cobra"

	"github.com/forkd/forkd/bridge/api"
	"github.com/forkd/forkd/bridge/client"
)

func unpackCommand() *cobra.Command {
	var options client.UnpackOptions
	cmd := &cobra.Command{
		Use: "unpack PATH", Short: "Add the snapshot in a pack, and print its tag; with PATH as -, from standard input", Args: cobra.ExactArgs(1),
	}
	cmd.Flags().StringVar(&options.Tag, "tag", "", "the snapshot's name (default: the one in the pack)")
	cmd.Flags().BoolVar(&options.Replace, "force", false, "replace a snapshot of that name, once the pack has proved good")
	return valueCommand(cmd, func(ctx context.Context, daemon connection, args []string) (api.Snapshot, error) {
		file, err := openPack(args[0])
		if err != nil {
			return api.Snapshot{}, err
		}
		defer file.Close()
		added, err := daemon.Unpack(ctx, interruptible(ctx, file), options)
		warn(added.Tag, added.Warning)
		return added, err
	}, tagOf)
}

func openPack(path string) (*os.File, error) {
	if path == "-" {
		if isTerminal(os.Stdin) {
			return nil, usageError("a pack is not read from a terminal: redirect it, or name a file")
		}
		return os.Stdin, nil
	}
	if info, err := os.Stat(path); err == nil && info.IsDir() {
		return nil, fmt.Errorf("%s is a directory, not a pack", path)
	}
	return os.Open(path)
}

// interruptible gives way to Ctrl-C, which a read of a silent pipe would not.
func interruptible(ctx context.Context, source io.Reader) io.Reader {
	reader, writer := io.Pipe()
	context.AfterFunc(ctx, func() { writer.CloseWithError(ctx.Err()) })
	go func() {
		_, err := io.Copy(writer, source)
		writer.CloseWithError(err)
	}()
	return reader
}
