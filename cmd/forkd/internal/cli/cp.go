package cli

import (
	"context"
	"errors"
	"fmt"
	"io"
	"os"
	"runtime"
	"strings"
	"sync/atomic"
	"time"

	"github.com/spf13/cobra"
	"github.com/vbauerster/mpb/v8"
	"github.com/vbauerster/mpb/v8/decor"

	"github.com/forkd/forkd/bridge/client"
)

// progressDelay spares a short copy the flicker of a bar.
const progressDelay = 300 * time.Millisecond

func cpCommand() *cobra.Command {
	var user, service string
	cmd := copyCommand("sandbox", "ID", func(ctx context.Context, daemon connection, id string) (client.Files, error) {
		id, err := daemon.wholeID(ctx, id)
		return daemon.Files(id, user).InService(service), err
	})
	cmd.Short = "Copy a file or directory to, from or between sandboxes"
	cmd.Flags().StringVarP(&user, "user", "u", "", "whose rights and ownership apply in the sandbox (default: as for commands)")
	cmd.Flags().StringVar(&service, "service", "", "use the files of this Compose service's container")
	return cmd
}

// copyCommand copies to and from a kind of owner, whose name before a path is shown as operand.
func copyCommand(kind, operand string, filesOf func(ctx context.Context, daemon connection, owner string) (client.Files, error)) *cobra.Command {
	var quiet bool
	cmd := &cobra.Command{
		Use: "cp SOURCE TARGET",
		Long: `Copy a file or directory. A path in a ` + kind + ` is written ` + operand + `:PATH.

If TARGET is a directory or ends in a slash, SOURCE goes into it under its own name.
SOURCE/. stands for a directory's contents. "-" is standard input or output, on which
a directory travels as a tar.`,
		Args: func(_ *cobra.Command, args []string) error {
			if len(args) != 2 || args[0] == "" || args[1] == "" {
				return errors.New("give a source and a target")
			}
			if sandboxOf(args[0], runtime.GOOS) == "" && sandboxOf(args[1], runtime.GOOS) == "" {
				return fmt.Errorf("one of the two must be in a %s, written %s:PATH", kind, operand)
			}
			return nil
		},
		RunE: withDaemon(func(ctx context.Context, _ *cobra.Command, daemon connection, args []string) error {
			var places [2]place
			for i, arg := range args {
				if id := sandboxOf(arg, runtime.GOOS); id != "" {
					files, err := filesOf(ctx, daemon, id)
					if err != nil {
						return err
					}
					places[i] = newGuestPlace(files, arg[len(id)+1:])
				} else if arg == "-" {
					places[i] = standardStreams{}
				} else {
					places[i] = localPlace(arg)
				}
			}
			// A bar would be mixed into what is typed or shown.
			sharesTerminal := (args[0] == "-" && isTerminal(os.Stdin)) || (args[1] == "-" && isTerminal(os.Stdout))
			return copyBetween(ctx, places[0], places[1], !quiet && !sharesTerminal && isTerminal(os.Stderr))
		}),
	}
	cmd.Flags().BoolVarP(&quiet, "quiet", "q", false, "show no progress bar")
	return cmd
}

// sandboxOf returns the ID of ID:PATH, or nothing for a local path such as ./a:b or C:\a.
func sandboxOf(arg, system string) string {
	id, _, found := strings.Cut(arg, ":")
	if !found || strings.ContainsAny(id, `/\`) || (system == "windows" && len(id) == 1) {
		return ""
	}
	return id
}

func copyBetween(ctx context.Context, from, to place, showProgress bool) error {
	ctx, cancel := context.WithCancel(ctx)
	defer cancel()
	load, err := from.open(ctx)
	if err != nil {
		return err
	}
	return consume(load.content, load.size, showProgress, func(content io.Reader) error { return to.store(ctx, load, content) })
}

// consume lets use read content, and closes that. If the reading fails it says why, since use knows only that its input did.
func consume(content io.ReadCloser, size int64, showProgress bool, use func(io.Reader) error) error {
	defer content.Close()
	source := &sourceReader{Reader: content, count: func(int) {}}
	if showProgress {
		var done func()
		source.count, done = progressBar(size)
		defer done()
	}
	err := use(source)
	if failure := source.failure.Load(); err != nil && failure != nil {
		if err = *failure; errors.Is(err, io.ErrUnexpectedEOF) {
			return errors.New("the download broke off, as a file could not be read or the sandbox is gone; the daemon's log says which")
		}
	}
	return err
}

// sourceReader counts what is read, and remembers why reading failed.
type sourceReader struct {
	io.Reader
	count   func(int)
	failure atomic.Pointer[error]
}

func (r *sourceReader) Read(buffer []byte) (int, error) {
	n, err := r.Reader.Read(buffer)
	r.count(n)
	if err != nil && !errors.Is(err, io.EOF) {
		r.failure.CompareAndSwap(nil, &err)
	}
	return n, err
}

// progressBar shows a spinner if the size is not known.
func progressBar(size int64) (count func(int), done func()) {
	begin := make(chan any)
	timer := time.AfterFunc(progressDelay, func() { close(begin) })
	progress := mpb.New(mpb.WithOutput(os.Stderr), mpb.WithWidth(40), mpb.WithRenderDelay(begin))
	speed := decor.AverageSpeed(decor.SizeB1024(0), "  % .1f")
	var bar *mpb.Bar
	if size > 0 {
		bar = progress.AddBar(size, mpb.BarRemoveOnComplete(), mpb.AppendDecorators(decor.CountersKibiByte("% .1f of % .1f"), speed))
	} else {
		bar = progress.AddSpinner(0, mpb.BarWidth(3), mpb.AppendDecorators(decor.CurrentKibiByte("% .1f"), speed))
	}
	return bar.IncrBy, func() {
		timer.Stop()
		bar.Abort(true)
		progress.Wait()
	}
}

func noteSkipped(name, reason string) {
	note(plainText(fmt.Sprintf("left out %s: %s", name, reason), ""))
}
