package cli

import (
	"bytes"
	"context"
	"crypto/rand"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"os"

	"github.com/spf13/cobra"

	"github.com/forkd/forkd/bridge/api"
	"github.com/forkd/forkd/bridge/client"
	"github.com/forkd/forkd/core/errdefs"
	"github.com/forkd/forkd/core/snapshot/pack"
)

func unpackCommand() *cobra.Command {
	var tag string
	var force bool
	cmd := &cobra.Command{
		Use: "unpack PATH", Short: "Add the snapshot in a pack, and print its tag; with PATH as -, from standard input", Args: cobra.ExactArgs(1),
		RunE: withDaemon(func(ctx context.Context, cmd *cobra.Command, daemon connection, args []string) error {
			file, err := openPack(args[0])
			if err != nil {
				return err
			}
			defer file.Close()
			var added api.Snapshot
			if source := interruptible(ctx, file); force {
				added, err = unpackOver(ctx, daemon, tag, source)
			} else {
				added, err = daemon.Unpack(ctx, tag, source)
			}
			if err != nil {
				return err
			}
			return printValue(cmd, added, added.Tag)
		}),
	}
	cmd.Flags().StringVar(&tag, "tag", "", "the snapshot's name (default: the one in the pack)")
	cmd.Flags().BoolVar(&force, "force", false, "replace a snapshot of that name, once the pack has proved good")
	return addJSONFlag(cmd)
}

func openPack(path string) (*os.File, error) {
	if path == "-" {
		if isTerminal(os.Stdin) {
			return nil, usageError("a pack is not read from a terminal: redirect it, or name a file")
		}
		return os.Stdin, nil
	}
	if info, err := os.Stat(path); err == nil && info.IsDir() {
		return nil, fmt.Errorf("%s is a folder, not a pack", path)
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

// peekTag returns the tag in a pack's manifest, and a reader that is at the pack's start again.
func peekTag(source io.Reader) (string, io.Reader, error) {
	var head bytes.Buffer
	opened, err := pack.Open(io.TeeReader(source, &head))
	if err != nil {
		return "", nil, err
	}
	defer opened.Close()
	var manifest struct{ Tag string }
	if json.Unmarshal(opened.Manifest, &manifest) != nil || manifest.Tag == "" {
		return "", nil, errors.New("the pack names no tag: give one with --tag")
	}
	return manifest.Tag, io.MultiReader(&head, source), nil
}

// unpackOver lets the old snapshot go only when the new one is whole in the daemon, under a spare tag.
func unpackOver(ctx context.Context, daemon connection, tag string, source io.Reader) (added api.Snapshot, err error) {
	if tag == "" {
		if tag, source, err = peekTag(source); err != nil {
			return added, err
		}
	}
	if taken, err := hasSnapshot(ctx, daemon, tag); err != nil {
		return added, err
	} else if !taken {
		return daemon.Unpack(ctx, tag, source)
	}
	spare, err := daemon.Unpack(ctx, "unpacked-"+rand.Text(), source)
	if err != nil {
		return added, err
	}
	ctx = context.WithoutCancel(ctx) // stopping halfway would leave the tag to neither
	if err = daemon.DeleteSnapshot(ctx, tag, client.DeleteOptions{Force: true}); err == nil || errors.Is(err, errdefs.NotFound) {
		added, err = copySnapshot(ctx, daemon, spare.Tag, tag)
	}
	if err != nil {
		return added, fmt.Errorf("the pack is unpacked as %s, but could not take the tag %s: %w", spare.Tag, tag, err)
	}
	return added, daemon.DeleteSnapshot(ctx, spare.Tag, client.DeleteOptions{})
}

// copySnapshot stands in for a rename, which the API lacks. A compaction would drop the labels and the layers.
func copySnapshot(ctx context.Context, daemon connection, from, to string) (api.Snapshot, error) {
	stream, err := daemon.Pack(ctx, from)
	if err != nil {
		return api.Snapshot{}, err
	}
	defer stream.Close()
	return daemon.Unpack(ctx, to, stream)
}
