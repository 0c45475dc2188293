package cli

import (
	"context"
	"fmt"
	"slices"

	"github.com/spf13/cobra"

	"github.com/forkd/forkd/bridge/api"
	"github.com/forkd/forkd/bridge/client"
)

// branchFlags are shared by branch and `snapshot --from-sandbox`.
type branchFlags struct {
	tag, mode string
	noWait    bool
	labels    []string
	ttl       *float64
}

func (f *branchFlags) branch(ctx context.Context, cmd *cobra.Command, daemon connection, id string) error {
	labels, err := parseLabels(f.labels)
	if err != nil {
		return err
	}
	request := api.BranchRequest{Tag: f.tag, Mode: f.mode, Wait: new(!f.noWait), Labels: labels, TTLSecs: orZero(f.ttl)}
	saved, err := daemon.Branch(ctx, id, request)
	if err != nil {
		return err
	}
	warn(saved.Tag, saved.Warning)
	return printValue(cmd, saved, saved.Tag)
}

func branchCommand() *cobra.Command {
	var branching branchFlags
	cmd := &cobra.Command{
		Use: "branch ID", Short: "Save a sandbox as a snapshot while it runs on, and print the tag",
		Args: func(cmd *cobra.Command, args []string) error {
			if !slices.Contains([]string{api.ModeDiff, api.ModeFull, api.ModeLive}, branching.mode) {
				return fmt.Errorf("--mode %q is not diff, full or live", branching.mode)
			}
			return cobra.ExactArgs(1)(cmd, args)
		},
		RunE: withDaemon(func(ctx context.Context, cmd *cobra.Command, daemon connection, args []string) error {
			return branching.branch(ctx, cmd, daemon, args[0])
		}),
	}
	flags := cmd.Flags()
	flags.StringVar(&branching.tag, "tag", "", "the snapshot's name (default: a random one)")
	flags.StringVar(&branching.mode, "mode", api.ModeDiff, "diff stores what changed, full starts a chain of its own, live is diff")
	flags.BoolVar(&branching.noWait, "no-wait", false, "return once the sandbox runs again, before the snapshot is written")
	flags.StringArrayVarP(&branching.labels, "label", "l", nil, "give the snapshot the label key=value")
	flags.Var(secondsFlag(&branching.ttl), "ttl-secs", "delete the tag after this long; 0 is never")
	return addJSONFlag(cmd)
}

// changeCommand completes a command that changes one sandbox, and prints nothing without --json.
func changeCommand(cmd *cobra.Command, change daemonCall[api.Sandbox]) *cobra.Command {
	return printing(cmd, change, func(changed api.Sandbox) error {
		if warn(changed.ID, changed.Warning); !wantsJSON(cmd) {
			return nil
		}
		return printJSON(changed)
	})
}

func rollbackCommand() *cobra.Command {
	cmd := command("rollback ID TAG", "Give a sandbox a snapshot's memory and disk; its id stays")
	return changeCommand(cmd, func(ctx context.Context, daemon connection, args []string) (api.Sandbox, error) {
		return daemon.Rollback(ctx, args[0], args[1])
	})
}

func restartCommand() *cobra.Command {
	cmd := command("restart ID", "Boot a sandbox from its own disk, also after it has failed")
	return changeCommand(cmd, oneArg((*client.Client).Restart))
}

func setCommand() *cobra.Command {
	var patch api.SandboxPatch
	var egress egressFlags
	var entries []string
	var clearLabels, clearNetwork, clearSecrets bool
	cmd := command("set ID", "Change a sandbox's time to live, idle pause, labels, network, secrets or checkpoints")
	bindLifetime(cmd, &patch.TTLSecs, &patch.IdlePauseSecs)
	egress.bind(cmd)
	bindCheckpoints(cmd, &patch.Checkpoints)
	cmd.Flags().StringArrayVarP(&entries, "label", "l", nil, "key=value; those given replace all its labels")
	cmd.Flags().BoolVar(&clearLabels, "clear-labels", false, "remove all its labels")
	bindClearNetwork(cmd, &clearNetwork)
	cmd.Flags().BoolVar(&clearSecrets, "clear-secrets", false, "remove all its secrets")
	cmd.MarkFlagsOneRequired("ttl-secs", "idle-pause-secs", "label", "clear-labels", "allow", "deny", "offline", "clear-network", "secret", "clear-secrets", "checkpoints")
	cmd.MarkFlagsMutuallyExclusive("secret", "clear-secrets")
	cmd.MarkFlagsMutuallyExclusive("label", "clear-labels")
	return changeCommand(cmd, func(ctx context.Context, daemon connection, args []string) (_ api.Sandbox, err error) {
		if patch.Labels, err = parseLabels(entries); err != nil {
			return api.Sandbox{}, err
		}
		if clearLabels {
			patch.Labels = map[string]string{}
		}
		if patch.Network, patch.Secrets, err = egress.options(ctx, daemon, args[0]); err != nil {
			return api.Sandbox{}, err
		}
		if clearNetwork {
			patch.Network = &api.Network{}
		}
		if clearSecrets {
			patch.Secrets = map[string]api.Secret{}
		}
		return daemon.Update(ctx, args[0], patch)
	})
}

func pauseCommand() *cobra.Command {
	return changeEachCommand("pause ID...", "Put sandboxes on disk and free their memory; any call wakes them", (*client.Client).Pause)
}

func resumeCommand() *cobra.Command {
	var request api.ResumeRequest
	cmd := changeEachCommand("resume ID...", "Wake paused sandboxes", func(daemon *client.Client, ctx context.Context, id string) (api.Sandbox, error) { //nolint:revive // a method expression's order
		return daemon.ResumeWith(ctx, id, request)
	})
	bindWait(cmd, &request.WaitSecs)
	return cmd
}

// changeEachCommand is changeCommand for many. With --json it lists those that did not fail.
func changeEachCommand(use, short string, change func(*client.Client, context.Context, string) (api.Sandbox, error)) *cobra.Command {
	return addJSONFlag(&cobra.Command{
		Use: use, Short: short, Args: cobra.MinimumNArgs(1),
		RunE: withDaemon(func(ctx context.Context, cmd *cobra.Command, daemon connection, ids []string) error {
			changed := make([]api.Sandbox, len(ids))
			failures := forEach(ids, func(i int, id string) (err error) {
				changed[i], err = change(daemon.Client, ctx, id)
				warn(id, changed[i].Warning)
				return err
			})
			if wantsJSON(cmd) {
				if err := printJSON(slices.DeleteFunc(changed, func(s api.Sandbox) bool { return s.ID == "" })); err != nil {
					return err
				}
			}
			return failures
		}),
	})
}
