package cli

import (
	"cmp"
	"context"
	"encoding/base64"
	"errors"
	"fmt"
	"io"
	"os"
	"strings"
	"unicode/utf8"

	"github.com/spf13/cobra"
	"golang.org/x/text/encoding/unicode"
	"golang.org/x/text/transform"

	"github.com/forkd/forkd/bridge/api"
	"github.com/forkd/forkd/core/guest"
)

// maxInput keeps an endless pipe from filling memory. The daemon has its own, lower limit.
const maxInput = 64 << 20

// execFlags are shared by run and exec.
type execFlags struct {
	cwd, user   string
	timeoutSecs float64
	stdin       bool
}

func (f *execFlags) bind(cmd *cobra.Command) {
	flags := cmd.Flags()
	flags.StringVarP(&f.cwd, "cwd", "w", "", "working directory (default: the user's home)")
	flags.StringVarP(&f.user, "user", "u", "", "user to run as (default root)")
	flags.BoolVarP(&f.stdin, "stdin", "i", false, "read standard input to its end, and pass it on")
	bindTimeout(cmd, &f.timeoutSecs)
}

func bindTimeout(cmd *cobra.Command, seconds *float64) {
	cmd.Flags().Float64Var(seconds, "timeout-secs", 30, "stop it after this long; 0 is no limit")
}

func needsCommand(_ *cobra.Command, args []string) error {
	if len(args) == 0 {
		return errors.New("a command is required, after --")
	}
	return nil
}

func (f *execFlags) run(ctx context.Context, daemon connection, id string, args []string, env map[string]string) error {
	request := api.ExecRequest{Args: args, Env: env, Cwd: f.cwd, User: f.user, TimeoutSecs: &f.timeoutSecs, Encoding: api.Base64}
	if f.stdin {
		input, err := readInput(ctx, os.Stdin)
		if err != nil {
			return err
		}
		request.Stdin = base64.StdEncoding.EncodeToString(input)
	}
	result, err := daemon.Exec(ctx, id, request)
	if err != nil {
		return err
	}
	if err := errors.Join(decodeTo(os.Stdout, result.Stdout), decodeTo(os.Stderr, result.Stderr)); err != nil {
		return err
	}
	if result.TimedOut {
		note(fmt.Sprintf("the command was stopped after %g s (--timeout-secs)", f.timeoutSecs))
	}
	return passOn(result.Ending)
}

// readInput gives way to Ctrl-C, which a plain read of a terminal would not.
func readInput(ctx context.Context, source io.Reader) ([]byte, error) {
	var input []byte
	done := make(chan error, 1)
	go func() {
		var err error
		input, err = io.ReadAll(io.LimitReader(source, maxInput+1))
		done <- err
	}()
	select {
	case <-ctx.Done():
		return nil, ctx.Err()
	case err := <-done:
		if len(input) > maxInput {
			err = fmt.Errorf("standard input is over the limit of %d MiB", maxInput>>20)
		}
		return input, err
	}
}

func decodeTo(out io.Writer, encoded string) error {
	_, err := io.Copy(out, base64.NewDecoder(base64.StdEncoding, strings.NewReader(encoded)))
	return err
}

// passOn ends forkd as a shell would have seen the command end.
func passOn(ending api.Ending) error {
	if ending.Truncated {
		note("the output was cut at the daemon's limit (limits.output_bytes)")
	}
	if ending.OOMKilled {
		note("a process was killed for lack of memory")
	}
	switch {
	case ending.TimedOut:
		return exitError{status: exitTimeout}
	case ending.ExitCode != 0:
		return exitError{status: guest.ShellStatus(ending.ExitCode)}
	}
	return nil
}

func runCommand() *cobra.Command {
	var spawning spawnFlags
	var running execFlags
	cmd := &cobra.Command{
		Use: "run [flags] -- COMMAND...", Short: "Run a command in a fresh sandbox, and remove that", Args: needsCommand,
		Example: "  forkd run -- python3 -c 'print(6 * 7)'",
		RunE: withDaemon(func(ctx context.Context, _ *cobra.Command, daemon connection, args []string) error {
			children, err := spawning.spawn(ctx, daemon, 1)
			if err != nil {
				return err
			}
			defer discard(ctx, daemon, children[0].ID)
			return running.run(ctx, daemon, children[0].ID, args, nil)
		}),
	}
	cmd.Flags().SetInterspersed(false)
	spawning.bind(cmd)
	running.bind(cmd)
	return cmd
}

func execCommand() *cobra.Command {
	var running execFlags
	cmd := &cobra.Command{Use: "exec [flags] ID -- COMMAND...", Short: "Run a command in a sandbox"}
	running.bind(cmd)
	entries := cmd.Flags().StringArrayP("env", "e", nil, "set NAME=value, or pass on NAME from here")
	return onSandbox(cmd, needsCommand, func(ctx context.Context, daemon connection, id string, args []string) error {
		env, err := parseEnv(*entries)
		if err != nil {
			return err
		}
		return running.run(ctx, daemon, id, args, env)
	})
}

func evalCommand() *cobra.Command {
	var timeoutSecs float64
	cmd := &cobra.Command{
		Use: "eval [flags] ID CODE", Short: "Run Python in a sandbox's warm interpreter; with CODE as -, from standard input",
		Example: "  forkd eval $id 'np.arange(10).sum()'",
	}
	bindTimeout(cmd, &timeoutSecs)
	return addJSONFlag(onSandbox(cmd, cobra.MinimumNArgs(1), func(ctx context.Context, daemon connection, id string, args []string) error {
		code, err := readCode(ctx, strings.Join(args, " "))
		if err != nil {
			return err
		}
		result, err := daemon.Eval(ctx, id, api.EvalRequest{Code: code, TimeoutSecs: &timeoutSecs})
		if err != nil {
			return err
		}
		if wantsJSON(cmd) {
			err = printJSON(result)
		} else {
			printEval(result)
		}
		return cmp.Or(err, passOn(result.Ending))
	}))
}

// readCode takes a file from standard input as editors save it, with a byte-order mark or as UTF-16.
func readCode(ctx context.Context, argument string) (string, error) {
	if argument != "-" {
		return argument, nil
	}
	code, err := readInput(ctx, transform.NewReader(os.Stdin, unicode.BOMOverride(transform.Nop)))
	if err == nil && !utf8.Valid(code) {
		err = errors.New("the code on standard input is not UTF-8: save it as that")
	}
	return string(code), err
}

func printEval(result api.EvalResult) {
	fmt.Print(result.Stdout)
	fmt.Fprint(os.Stderr, result.Stderr)
	if result.Result != nil {
		fmt.Println(*result.Result)
	}
	if result.Traceback != nil {
		fmt.Fprint(os.Stderr, *result.Traceback)
	}
	if result.Error != nil && (result.Traceback == nil || result.TimedOut) {
		note(plainText(*result.Error, "\n"))
	}
}
