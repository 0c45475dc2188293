package cli

import (
	"cmp"
	"context"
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
)

// maxInput keeps an endless pipe from filling memory. The daemon has its own, lower limit.
const maxInput = 64 << 20

func evalCommand() *cobra.Command {
	var timeoutSecs float64
	cmd := &cobra.Command{
		Use: "eval [flags] ID CODE", Short: "Run Python in a sandbox's warm interpreter",
		Long: "Run Python in a sandbox's warm interpreter. With CODE as -, it is read from standard input.",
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

func readCode(ctx context.Context, argument string) (string, error) {
	if argument != "-" {
		return argument, nil
	}
	code, err := readInput(ctx, maxInput+1)
	if len(code) > maxInput {
		err = fmt.Errorf("standard input is over the limit of %d MiB", maxInput>>20)
	} else if err == nil && !utf8.Valid(code) {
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

// readInput returns up to limit bytes of standard input. A byte-order mark names its encoding.
func readInput(ctx context.Context, limit int64) ([]byte, error) {
	return io.ReadAll(io.LimitReader(transform.NewReader(interruptible(ctx, os.Stdin), unicode.BOMOverride(transform.Nop)), limit))
}
