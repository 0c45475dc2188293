package cli

import (
	"context"
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"slices"

	"github.com/spf13/cobra"

	"github.com/forkd/forkd/bridge/api"
	"github.com/forkd/forkd/core/base/label"
)

// buildFlags describe a snapshot that the daemon prepares.
type buildFlags struct {
	request            api.SnapshotRequest
	vcpus              int
	memoryMiB, diskMiB int64
	env                []string
}

var buildFlagNames = []string{"from", "vcpus", "mem-size-mib", "disk-mib", "env", "run", "warm", "kernel", "rootfs"}

func (f *buildFlags) bind(cmd *cobra.Command) {
	flags := cmd.Flags()
	flags.StringVar(&f.request.From, "from", "", "a snapshot to add a layer to")
	flags.IntVar(&f.vcpus, "vcpus", 0, "CPUs (default 1)")
	flags.Int64Var(&f.memoryMiB, "mem-size-mib", 0, "memory (default 512)")
	flags.Int64Var(&f.diskMiB, "disk-mib", 0, "size of the private disk, which is sparse (default 10240)")
	flags.StringArrayVarP(&f.env, "env", "e", nil, "set NAME=value, or pass on NAME from here")
	flags.StringArrayVar(&f.request.Run, "run", nil, "shell command to run first")
	flags.StringVar(&f.request.Warm, "warm", "", "Python to run in the warm interpreter")
	flags.StringVar(&f.request.Kernel, "kernel", "", "a kernel on the daemon's host, in place of forkd's")
	flags.StringVar(&f.request.RootFS, "rootfs", "", "an ext4 image on the daemon's host, in place of the default")
	ignoreFlags(cmd, "rw")
	ignoreValues(cmd, "tap", "boot-wait-secs")
}

func (f *buildFlags) build(ctx context.Context, daemon connection, tag string, labels []string) (created api.Snapshot, err error) {
	request := f.request
	if request.Env, err = parseEnv(f.env); err != nil {
		return created, err
	}
	if request.Labels, err = parseLabels(labels); err != nil {
		return created, err
	}
	request.Tag, request.Kernel, request.RootFS = tag, absolute(request.Kernel), absolute(request.RootFS)
	request.VCPUs, request.MemoryMiB, request.DiskMiB = unlessZero(f.vcpus), unlessZero(f.memoryMiB), unlessZero(f.diskMiB)
	create := func() (api.Snapshot, error) { return daemon.CreateSnapshot(ctx, request) }
	if request.From != "" {
		return usingSnapshot(ctx, daemon, request.From, create)
	}
	return firstUse(ctx, daemon, needsImage, create)
}

// absolute is needed because the daemon has a working directory of its own.
func absolute(path string) string {
	if resolved, err := filepath.Abs(path); err == nil && path != "" {
		return resolved
	}
	return path
}

func snapshotCommand() *cobra.Command {
	var building buildFlags
	var branching branchFlags
	var source string
	var live bool
	cmd := &cobra.Command{
		Use: "snapshot --tag TAG", Short: "Boot a parent or restore a snapshot, prepare it and save it",
		Args: cobra.MatchAll(cobra.NoArgs, checkSnapshotForm),
		RunE: withDaemon(func(ctx context.Context, cmd *cobra.Command, daemon connection, _ []string) error {
			if cmd.Flags().Changed("from-sandbox") {
				if live {
					branching.mode = api.ModeLive
				}
				return branching.branch(ctx, cmd, daemon, source)
			}
			created, err := building.build(ctx, daemon, branching.tag, branching.labels)
			if err != nil {
				return err
			}
			return printValue(cmd, created, created.Tag)
		}),
	}
	building.bind(cmd)
	flags := cmd.Flags()
	flags.StringVar(&branching.tag, "tag", "", "the snapshot's name")
	flags.StringArrayVarP(&branching.labels, "label", "l", nil, "give the snapshot the label key=value")
	flags.StringVar(&source, "from-sandbox", "", "save this sandbox instead, as branch does")
	flags.Bool("diff", false, "with --from-sandbox: store what changed, which is the default")
	flags.BoolVar(&live, "live", false, "with --from-sandbox: the mode live")
	flags.BoolVar(&branching.noWait, "no-wait", false, "with --from-sandbox: return before the snapshot is written")
	cmd.MarkFlagsMutuallyExclusive("diff", "live")
	for _, name := range []string{"from-sandbox", "diff", "live", "no-wait"} { // the Rust forkd's form of branch
		_ = flags.MarkHidden(name)
	}
	return addJSONFlag(cmd)
}

// checkSnapshotForm keeps the flags of a build and those of a branch apart.
func checkSnapshotForm(cmd *cobra.Command, _ []string) error {
	given := cmd.Flags().Changed
	if given("from-sandbox") {
		if i := slices.IndexFunc(buildFlagNames, given); i >= 0 {
			return fmt.Errorf("--from-sandbox saves a sandbox as it is, so it takes no --%s", buildFlagNames[i])
		}
		return nil
	}
	if given("diff") || given("live") || given("no-wait") {
		return errors.New("--diff, --live and --no-wait need --from-sandbox")
	}
	return cmd.MarkFlagRequired("tag")
}

// snapshotDiffCommand uses a sandbox of its own, because a build has no limit for each command.
func snapshotDiffCommand() *cobra.Command {
	var spawning spawnFlags
	var branching branchFlags
	var script string
	var timeoutSecs float64
	cmd := &cobra.Command{
		Use: "snapshot-diff --from TAG --tag TAG --exec COMMAND", Short: "Run a command on a snapshot, and save what it changed", Args: cobra.NoArgs,
		RunE: withDaemon(func(ctx context.Context, cmd *cobra.Command, daemon connection, _ []string) error {
			if err := checkTagIsFree(ctx, daemon, branching.tag); err != nil {
				return err
			}
			children, err := spawning.spawn(ctx, daemon, 1)
			if err != nil {
				return err
			}
			id := children[0].ID
			defer discard(ctx, daemon, id)
			result, err := daemon.Exec(ctx, id, api.ExecRequest{Args: []string{"/bin/sh", "-c", script}, TimeoutSecs: &timeoutSecs, Encoding: api.Base64})
			if err != nil {
				return err
			}
			if err := errors.Join(decodeTo(os.Stderr, result.Stdout), decodeTo(os.Stderr, result.Stderr)); err != nil {
				return err
			}
			if result.TimedOut {
				note(fmt.Sprintf("the command was stopped after %g s (--exec-timeout-secs)", timeoutSecs))
			}
			if err := passOn(result.Ending); err != nil {
				note("the command failed, so nothing was saved")
				return err
			}
			return branching.branch(ctx, cmd, daemon, id)
		}),
	}
	flags := cmd.Flags()
	flags.StringVar(&spawning.tag, "from", "", "the snapshot to start from")
	flags.StringVar(&branching.tag, "tag", "", "the new snapshot's name")
	flags.StringVar(&script, "exec", "", "the shell command")
	flags.Float64Var(&timeoutSecs, "exec-timeout-secs", 600, "stop it after this long; 0 is no limit")
	requireFlags(cmd, "from", "tag", "exec")
	return addJSONFlag(cmd)
}

// checkTagIsFree spares long work whose result could not be named.
func checkTagIsFree(ctx context.Context, daemon connection, tag string) error {
	if err := label.CheckTag(tag); err != nil {
		return err
	}
	snapshots, err := daemon.Snapshots(ctx)
	if slices.ContainsFunc(snapshots, func(s api.Snapshot) bool { return s.Tag == tag }) {
		return fmt.Errorf("the snapshot %s already exists", tag)
	}
	return err
}
