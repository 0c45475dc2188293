package cli

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"io"
	"io/fs"
	"os"
	"path/filepath"

	"github.com/spf13/cobra"
	"golang.org/x/term"

	"github.com/forkd/forkd/bridge/api"
	"github.com/forkd/forkd/bridge/client"
	"github.com/forkd/forkd/core/base/label"
)

const packSuffix = ".forkd-snapshot.tar.zst"

type packed struct {
	Tag   string `json:"tag"`
	Path  string `json:"path"`
	Bytes int64  `json:"bytes"`
}

func packCommand() *cobra.Command {
	var tag, output string
	cmd := &cobra.Command{
		Use: "pack TAG", Short: "Write a snapshot and its chain to one file, and print the path",
		Args: func(cmd *cobra.Command, args []string) error {
			if len(args) > 1 || (len(args) == 1) == (tag != "") {
				return errors.New("give one tag, as the argument or with --tag")
			}
			if output == "-" && wantsJSON(cmd) {
				return errors.New("with -o - the pack takes standard output, so --json cannot")
			}
			return nil
		},
		RunE: withDaemon(func(ctx context.Context, cmd *cobra.Command, daemon connection, args []string) error {
			if len(args) == 1 {
				tag = args[0]
			}
			if err := label.CheckTag(tag); err != nil { // it may become a file's name
				return err
			}
			result := packed{Tag: tag, Path: cmp.Or(output, tag+packSuffix)}
			download := func(file *os.File) (err error) {
				result.Bytes, err = downloadPack(ctx, daemon, tag, file)
				return err
			}
			if output == "-" {
				return download(os.Stdout)
			}
			if info, err := os.Stat(result.Path); err == nil && !info.Mode().IsRegular() {
				return fmt.Errorf("%s is not a regular file: name one, or use -o - for a pipe", result.Path)
			}
			if err := writeWhole(result.Path, download); err != nil {
				return err
			}
			return printValue(cmd, result, result.Path)
		}),
	}
	cmd.Flags().StringVar(&tag, "tag", "", "the snapshot, in place of TAG")
	cmd.Flags().StringVarP(&output, "output", "o", "", "the file, or - for standard output (default TAG"+packSuffix+")")
	return addJSONFlag(cmd)
}

func downloadPack(ctx context.Context, daemon connection, tag string, file *os.File) (int64, error) {
	if isTerminal(file) {
		return 0, usageError("a pack is not written to a terminal: redirect it, or use -o FILE")
	}
	stream, err := daemon.Pack(ctx, tag)
	if err != nil {
		return 0, err
	}
	defer stream.Close()
	size, err := io.Copy(file, stream)
	if errors.Is(err, io.ErrUnexpectedEOF) {
		err = fmt.Errorf("the daemon broke off the pack of %s after %s; its log says why", tag, mebibytes(size))
	}
	return size, err
}

func isTerminal(file *os.File) bool { return term.IsTerminal(int(file.Fd())) }

// writeWhole replaces path only once write has succeeded. The file is private, as a guest's memory may hold secrets.
func writeWhole(path string, write func(*os.File) error) error {
	if target, err := filepath.EvalSymlinks(path); err == nil {
		path = target
	}
	file, err := os.CreateTemp(filepath.Dir(path), ".partial-*")
	if err == nil {
		defer os.Remove(file.Name())
		err = cmp.Or(write(file), file.Sync(), file.Close())
	}
	if failure, ok := errors.AsType[*fs.PathError](err); ok {
		return fmt.Errorf("cannot write %s: %w", path, failure.Err) // the temporary name would only confuse
	} else if err != nil {
		return err
	}
	return os.Rename(file.Name(), path)
}

func unpackCommand() *cobra.Command {
	var options client.UnpackOptions
	cmd := command("unpack PATH", "Add the snapshot in a pack, and print its tag; with PATH as -, from standard input")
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
