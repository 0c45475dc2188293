package cli

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"io"
	"os"
	"slices"
	"strings"

	"github.com/spf13/cobra"
	"github.com/spf13/pflag"

	"github.com/forkd/forkd/bridge/api"
)

// loginShell prefers bash, which an image need not have.
var loginShell = []string{"/bin/sh", "-c", "command -v bash >/dev/null && exec bash -l; exec sh -l"}

// execFlags are shared by the commands that start a program.
type execFlags struct {
	cwd, user, service, session string
	timeoutSecs                 float64
	stdin, tty, detach          bool
}

func (f *execFlags) bindAccount(cmd *cobra.Command) {
	cmd.Flags().StringVarP(&f.cwd, "cwd", "w", "", "working directory (default: the image's, or the user's home)")
	cmd.Flags().StringVarP(&f.user, "user", "u", "", "user to run as (default: the image's, or root)")
	cmd.Flags().StringVar(&f.service, "service", "", "run in the container of this Compose service")
}

func (f *execFlags) bind(cmd *cobra.Command) {
	f.bindAccount(cmd)
	cmd.Flags().BoolVarP(&f.stdin, "stdin", "i", false, "pass on standard input (default: unless it is a terminal)")
	cmd.Flags().BoolVarP(&f.tty, "tty", "t", false, "give it a terminal, and by default no time limit")
	bindTimeout(cmd, &f.timeoutSecs)
	cmd.PreRun = func(cmd *cobra.Command, _ []string) {
		if !cmd.Flags().Changed("stdin") {
			f.stdin = !f.detach && f.session == "" && (f.tty || !isTerminal(os.Stdin))
		}
		if (f.tty || f.detach) && !cmd.Flags().Changed("timeout-secs") {
			f.timeoutSecs = 0
		}
	}
}

func bindTimeout(cmd *cobra.Command, seconds *float64) {
	cmd.Flags().Float64Var(seconds, "timeout-secs", 30, "stop it after this long; 0 is no limit")
}

func needsCommand(_ *cobra.Command, args []string) error {
	if len(args) == 0 {
		return errors.New("a command is required")
	}
	return nil
}

func (f *execFlags) run(ctx context.Context, daemon connection, id string, args []string, env map[string]string) error {
	request := api.ProcessRequest{Args: args, Env: env, Cwd: f.cwd, User: f.user, Service: f.service, TimeoutSecs: f.timeoutSecs, Stdin: f.stdin}
	if f.session != "" {
		request.Session, request.Args = f.session, []string{strings.Join(args, " ")} // as ssh does
	}
	if f.tty {
		request.PTY = new(windowSize())
	}
	// Seen through, or Ctrl-C could leave a process whose id nobody has.
	process, err := daemon.StartProcess(context.WithoutCancel(ctx), id, request)
	if err != nil {
		return err
	}
	if f.detach {
		_, err := fmt.Println(process.ID)
		return err
	}
	exit, err := attach(ctx, process, f.stdin)
	if err != nil {
		stopping, cancel := context.WithTimeout(context.WithoutCancel(ctx), stopTimeout)
		defer cancel()
		_ = process.Kill(stopping) // err says more than its failure would
		return err
	}
	if exit.TimedOut {
		note(fmt.Sprintf("the command was stopped after %g s (--timeout-secs)", f.timeoutSecs))
	}
	err = passOnExit(exit)
	if exit.ExitCode == exitNotFound && exit.Error != nil && (strings.ContainsAny(args[0], " \t\n|&;<>$*=") || args[0] == "cd") {
		note("no shell reads the command. For one, write: sh -c " + plainText(quoteForShell(strings.Join(args, " ")), ""))
	}
	return err
}

func (f *execFlags) runInFresh(ctx context.Context, daemon connection, spawning spawnFlags, args []string) error {
	children, err := spawning.spawn(ctx, daemon, 1)
	if err != nil {
		return err
	}
	defer discard(ctx, daemon, children[0].ID)
	return f.run(ctx, daemon, children[0].ID, args, nil)
}

// isTagBeforeCommand tells `app -e A=b -- true` from `git diff -- a`: nothing but flags of run stands before the dashes.
func isTagBeforeCommand(cmd *cobra.Command, args []string) bool {
	if len(args) < 2 {
		return false
	}
	probe := pflag.NewFlagSet("", pflag.ContinueOnError)
	probe.SetInterspersed(false)
	probe.SetOutput(io.Discard)
	probe.AddFlagSet(cmd.Flags())
	err := probe.ParseAll(args[1:], func(*pflag.Flag, string) error { return nil })
	return err == nil && probe.ArgsLenAtDash() == 0
}

func runCommand() *cobra.Command {
	var spawning spawnFlags
	var running execFlags
	var program []string
	cmd := &cobra.Command{
		Use: "run [flags] [TAG] -- COMMAND...", Short: "Run a command in a new sandbox, and then remove the sandbox",
		Args: func(cmd *cobra.Command, args []string) (err error) {
			if program = args; cmd.ArgsLenAtDash() < 0 && spawning.tag == "" && isTagBeforeCommand(cmd, args) {
				spawning.tag = args[0]
				program, err = parseFlagsBefore(cmd, args[1:])
			}
			return cmp.Or(err, needsCommand(cmd, program))
		},
		RunE: withDaemon(func(ctx context.Context, cmd *cobra.Command, daemon connection, _ []string) error {
			err := running.runInFresh(ctx, daemon, spawning, program)
			// The first word was run as a program, and may have been meant as Docker means it.
			if errors.As(err, new(exitError)) && spawning.tag == "" && cmd.ArgsLenAtDash() < 0 {
				if _, absent := daemon.SnapshotInfo(ctx, program[0]); absent == nil {
					note(fmt.Sprintf("to start from the snapshot %s, write: forkd run --tag %[1]s -- COMMAND", program[0]))
				}
			}
			return err
		}),
	}
	cmd.SetFlagErrorFunc(func(_ *cobra.Command, err error) error {
		if unknown, ok := errors.AsType[*pflag.NotExistError](err); ok && slices.Contains([]string{"d", "detach", "p", "publish", "name"}, unknown.GetSpecifiedName()) {
			return fmt.Errorf("%w: `forkd fork` starts a sandbox that stays, and `forkd forward` brings its ports here", err)
		}
		return err
	})
	ignoreFlags(cmd, "rm")
	cmd.Flags().SetInterspersed(false)
	spawning.bind(cmd)
	running.bind(cmd)
	return cmd
}

func execCommand() *cobra.Command {
	var running execFlags
	cmd := &cobra.Command{Use: "exec [flags] ID COMMAND...", Short: "Run a command in a sandbox"}
	cmd.Flags().SetInterspersed(false)
	running.bind(cmd)
	cmd.Flags().BoolVarP(&running.detach, "detach", "d", false, "print its id and leave it running, by default with no time limit")
	cmd.Flags().StringVar(&running.session, "session", "", "run it in the shell of this name, which keeps its directory and variables")
	entries := cmd.Flags().StringArrayP("env", "e", nil, "set NAME=value, or pass on NAME from here")
	return onSandbox(cmd, needsCommand, func(ctx context.Context, daemon connection, id string, args []string) error {
		env, err := parseEnv(*entries)
		if err != nil {
			return err
		}
		return running.run(ctx, daemon, id, args, env)
	})
}

func shellCommand() *cobra.Command {
	var spawning spawnFlags
	running := execFlags{stdin: true, tty: true}
	cmd := &cobra.Command{
		Use: "shell [flags] [ID]", Short: "Open a terminal in a sandbox, or in a temporary one",
		Args: func(cmd *cobra.Command, args []string) (err error) {
			cmd.LocalFlags().VisitAll(func(flag *pflag.Flag) {
				if len(args) > 0 && flag.Changed && !slices.Contains([]string{"cwd", "user", "env", "service"}, flag.Name) {
					err = fmt.Errorf("--%s is for a fresh sandbox: give either it or an id", flag.Name)
				}
			})
			return cmp.Or(err, cobra.MaximumNArgs(1)(cmd, args))
		},
		RunE: withDaemon(func(ctx context.Context, _ *cobra.Command, daemon connection, args []string) error {
			if len(args) == 0 {
				return running.runInFresh(ctx, daemon, spawning, loginShell)
			}
			env, err := parseEnv(spawning.env)
			if err != nil {
				return err
			}
			return running.run(ctx, daemon, args[0], loginShell, env)
		}),
	}
	spawning.bind(cmd)
	running.bindAccount(cmd)
	return cmd
}
