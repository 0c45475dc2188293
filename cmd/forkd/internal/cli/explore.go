package cli

import (
	"cmp"
	"context"
	"crypto/rand"
	"errors"
	"fmt"
	"slices"
	"strconv"
	"strings"
	"time"

	"github.com/spf13/cobra"

	"github.com/forkd/forkd/bridge/api"
	"github.com/forkd/forkd/bridge/client"
	"github.com/forkd/forkd/cmd/forkd/internal/gitrepo"
)

const maxAttempts = 10_000

type exploreFlags struct {
	scripts, allow     []string
	tag, repo          string
	repoPath           string
	count, concurrency int
	timeout, wait      *float64
	goodEnough         float64
	dryRun             bool
	secrets            secretsFlag
	trial              client.Trial
}

// explored is the result, with the git branch of each attempt that has one.
type explored struct {
	client.Explored
	Branches map[int]string `json:"branches,omitempty"`
}

func exploreCommand() *cobra.Command {
	var f exploreFlags
	var id string
	cmd := &cobra.Command{
		Use: "explore [flags] [ID] [-- COMMAND...]", Short: "Try commands in forks of a sandbox, and have it become the best",
		Args: func(cmd *cobra.Command, args []string) (err error) {
			id, err = f.parse(cmd, args)
			return err
		},
		RunE: withDaemon(func(ctx context.Context, cmd *cobra.Command, daemon connection, _ []string) error {
			id, err := daemon.wholeID(ctx, id)
			if err != nil {
				return err
			}
			result, err := f.explore(ctx, cmd, daemon, id)
			if result.Attempts == nil || ctx.Err() != nil {
				return err
			}
			if err = errors.Join(printExplored(cmd, result), err); err == nil && result.Winner == nil {
				err = errors.New("every attempt failed; --json has their output")
			}
			return err
		}),
	}
	flags := cmd.Flags()
	flags.StringArrayVarP(&f.scripts, "candidate", "c", nil, "a shell command to try; repeat it for each")
	flags.IntVarP(&f.count, "n", "n", 1, "how many forks run COMMAND, each with its index in FORKD_ATTEMPT")
	flags.StringVar(&f.trial.Check, "check", "", "a shell command that must then succeed")
	flags.StringVar(&f.trial.Score, "score", "", "a shell command whose last line is the score (default: 1)")
	flags.Float64Var(&f.goodEnough, "good-enough", 0, "stop at the first score that is at least this")
	flags.IntVar(&f.concurrency, "concurrency", client.DefaultConcurrency, "how many run at once")
	flags.Var(secondsFlag(&f.timeout), "timeout-secs", "stop each attempt after this long (default: no limit)")
	flags.BoolVar(&f.dryRun, "dry-run", false, "leave the sandbox as it was, and release no outbox")
	flags.StringVar(&f.repo, "repo", "", "work in a copy of this git repository, and bring each attempt back as a branch")
	flags.StringVar(&f.repoPath, "repo-path", "", "where the copy goes (default: the working directory if that holds the project, else repo in it)")
	flags.StringVar(&f.tag, "tag", "", "without an ID, the "+startingTagUsage)
	flags.StringSliceVar(&f.allow, "allow", nil, "let the forks reach these (default: nothing)")
	flags.Var(&f.secrets, "secret", "let them send the variable NAME from here to these hosts, and never see it")
	flags.StringVarP(&f.trial.Cwd, "cwd", "w", "", "working directory")
	flags.StringVarP(&f.trial.User, "user", "u", "", "user to run as")
	bindWait(cmd, &f.wait)
	cmd.MarkFlagsMutuallyExclusive("candidate", "n")
	cmd.MarkFlagsMutuallyExclusive("repo", "cwd")
	return addJSONFlag(cmd)
}

func (f *exploreFlags) parse(cmd *cobra.Command, args []string) (id string, err error) {
	var command []string
	if dash := cmd.ArgsLenAtDash(); dash >= 0 {
		args, command = args[:dash], args[dash:]
	}
	switch {
	case len(args) > 1:
		return "", errors.New("give one sandbox's id, and a command after --")
	case len(args) == 1 && f.tag != "":
		return "", errors.New("give either a sandbox's id or --tag")
	case (len(command) == 0) == (len(f.scripts) == 0):
		return "", errors.New("give either a command after --, or -c for each candidate")
	case f.repoPath != "" && f.repo == "":
		return "", errors.New("--repo-path needs --repo")
	case f.count < 1 || f.count > maxAttempts || f.concurrency < 1:
		return "", fmt.Errorf("-n must be from 1 to %d, and --concurrency at least 1", maxAttempts)
	}
	for _, script := range f.scripts {
		f.trial.Commands = append(f.trial.Commands, api.Shell(script))
	}
	if len(command) > 0 {
		f.trial.Commands = slices.Repeat([][]string{command}, f.count)
	}
	return strings.Join(args, ""), f.secrets.err
}

func (f *exploreFlags) explore(ctx context.Context, cmd *cobra.Command, daemon connection, id string) (result explored, err error) {
	exploration := client.Exploration{
		Count: len(f.trial.Commands), Try: f.trial.Try(daemon.Client), Concurrency: f.concurrency, DiscardWinner: f.dryRun, KeepOutbox: f.dryRun,
		Timeout: time.Duration(min(orZero(f.timeout), 1e9) * float64(time.Second)), Children: api.ChildOptions{Secrets: f.secrets.given, WaitSecs: f.wait},
	}
	if cmd.Flags().Changed("good-enough") {
		exploration.GoodEnough = &f.goodEnough
	}
	if len(f.allow) > 0 {
		if exploration.Children.Network, _, err = (&egressFlags{network: networkFlags{allow: f.allow}}).options(ctx, daemon, id); err != nil {
			return result, err
		}
	}
	var branches []string
	if f.repo != "" {
		if branches, err = f.inRepo(ctx, daemon, &exploration); err != nil {
			return result, err
		}
	}
	run := func() (client.Explored, error) { return daemon.Explore(ctx, id, exploration) }
	if id == "" {
		exploration.Tag = startingTag(f.tag)
		result.Explored, err = usingSnapshot(ctx, daemon, exploration.Tag, run)
	} else {
		result.Explored, err = run()
	}
	result.Branches = map[int]string{}
	for index, branch := range branches {
		if branch != "" {
			result.Branches[index] = branch
		}
	}
	return result, err
}

// inRepo returns the list that gets each attempt's branch.
func (f *exploreFlags) inRepo(ctx context.Context, daemon connection, exploration *client.Exploration) ([]string, error) {
	repo, err := gitrepo.Open(ctx, f.repo)
	if err != nil {
		return nil, err
	}
	guest := func(id string) gitrepo.Guest {
		return gitrepo.Guest{Client: daemon.Client, Sandbox: id, User: f.trial.User, Dir: f.trial.Cwd}
	}
	branches, run := make([]string, exploration.Count), strings.ToLower(rand.Text()[:6])
	exploration.DiscardWinner = true
	exploration.Prepare = func(ctx context.Context, id string) (err error) {
		f.trial.Cwd, err = repo.CopyTo(ctx, guest(id), f.repoPath)
		return err
	}
	f.trial.AfterCommand = func(ctx context.Context, index int, child string) error {
		branch := fmt.Sprintf("forkd/%s/%d", run, index)
		err := repo.Fetch(ctx, guest(child), branch, fmt.Sprint("Attempt ", index))
		if err == nil {
			branches[index] = branch
		}
		return err
	}
	return branches, nil
}

func printExplored(cmd *cobra.Command, result explored) error {
	if wantsJSON(cmd) {
		return printJSON(result)
	}
	err := printTable(cmd, result.Attempts, "ATTEMPT OUTCOME SCORE TIME BRANCH ERROR", func(attempt client.Attempt) []any {
		score := "-"
		if attempt.Score != nil {
			score = strconv.FormatFloat(*attempt.Score, 'g', -1, 64)
		}
		if result.Winner != nil && *result.Winner == attempt.Index {
			attempt.Outcome = "won"
		}
		return []any{attempt.Index, attempt.Outcome, score, elapsed(attempt.DurationMS), cmp.Or(result.Branches[attempt.Index], "-"), attempt.Error}
	})
	if err != nil || len(result.Outbox) == 0 {
		return err
	}
	fmt.Println()
	return printOutbox(cmd, result.Outbox)
}
