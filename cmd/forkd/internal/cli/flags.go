package cli

import (
	"cmp"
	"context"
	"errors"
	"math"
	"os"
	"strconv"
	"strings"

	"github.com/spf13/cobra"
	"github.com/spf13/pflag"

	"github.com/forkd/forkd/core/base/label"
)

// ignoreFlags accepts switches of the Rust forkd or of Docker that are needless here. "force,f" has a short form.
func ignoreFlags(cmd *cobra.Command, names ...string) {
	for _, name := range names {
		name, short, _ := strings.Cut(name, ",")
		cmd.Flags().BoolP(name, short, false, "no effect")
		_ = cmd.Flags().MarkHidden(name)
	}
}

// ignoreValues is ignoreFlags for flags that take a value.
func ignoreValues(cmd *cobra.Command, names ...string) {
	for _, name := range names {
		cmd.Flags().String(name, "", "no effect")
		_ = cmd.Flags().MarkHidden(name)
	}
}

func unlessZero[T int | int64 | float64](value T) *T {
	if value == 0 {
		return nil
	}
	return &value
}

// flagValue hands a flag's text to set. The help shows kind after the flag's name.
type flagValue struct {
	kind string
	set  func(text string) error
}

func (v flagValue) Type() string          { return v.kind }
func (flagValue) String() string          { return "" }
func (v flagValue) Set(text string) error { return v.set(text) }

// secondsFlag leaves into nil unless it is given, since 0 means something.
func secondsFlag(into **float64) flagValue {
	return flagValue{"float", func(text string) error {
		seconds, err := strconv.ParseFloat(text, 64)
		if err != nil || seconds < 0 || math.IsNaN(seconds) || math.IsInf(seconds, 0) {
			return errors.New("it is not a number of seconds, from 0 up")
		}
		*into = &seconds
		return nil
	}}
}

func orZero(seconds *float64) float64 { return *cmp.Or(seconds, new(0.0)) }

// parseLabels gives nil for none, which a request leaves out: an empty map would erase inherited labels.
func parseLabels(entries []string) (map[string]string, error) {
	if len(entries) == 0 {
		return nil, nil
	}
	labels, err := label.Parse(entries)
	if err != nil {
		return nil, exitError{exitUsage, err}
	}
	return labels, nil
}

func parseEnv(entries []string) (map[string]string, error) {
	env := map[string]string{}
	for _, entry := range entries {
		name, value, given := strings.Cut(entry, "=")
		if !given {
			if value, given = os.LookupEnv(name); !given {
				return nil, usageError("--env %q is neither NAME=value nor a variable that is set", entry)
			}
		}
		env[name] = value
	}
	return env, nil
}

// onSandbox completes a command whose sandbox is its first argument, or --target as the Rust forkd has it.
func onSandbox(cmd *cobra.Command, check cobra.PositionalArgs, run func(ctx context.Context, daemon connection, id string, args []string) error) *cobra.Command {
	target := cmd.Flags().String("target", "", "the sandbox's guest_addr, in place of ID")
	_ = cmd.Flags().MarkHidden("target")
	var id string
	var rest []string
	cmd.Args = func(_ *cobra.Command, args []string) (err error) {
		if id, _, _ = strings.Cut(*target, ":"); id != "" {
			rest = args
		} else if len(args) == 0 || cmd.ArgsLenAtDash() == 0 {
			return errors.New("a sandbox's id is required; `forkd ls` lists them")
		} else if id, rest = args[0], args[1:]; cmd.Annotations[passesOnStatus] != "" {
			rest, err = parseFlagsBefore(cmd, rest)
		}
		return cmp.Or(err, check(cmd, rest))
	}
	cmd.RunE = func(cmd *cobra.Command, _ []string) error {
		return withDaemon(func(ctx context.Context, _ *cobra.Command, daemon connection, ids []string) error {
			return run(ctx, daemon, ids[0], rest)
		})(cmd, []string{id})
	}
	return cmd
}

// parseFlagsBefore takes the flags between an operand and a guest's command, whose own flags are left alone.
func parseFlagsBefore(cmd *cobra.Command, args []string) (command []string, err error) {
	if err = cmd.Flags().Parse(args); err == nil && cmd.Flags().Changed("help") {
		err = pflag.ErrHelp
	}
	return cmd.Flags().Args(), err
}

func requireFlags(cmd *cobra.Command, names ...string) {
	for _, name := range names {
		_ = cmd.MarkFlagRequired(name)
	}
}
