package cli

import (
	"cmp"
	"context"
	"errors"
	"os"
	"slices"
	"strconv"
	"strings"

	"github.com/spf13/cobra"

	"github.com/forkd/forkd/bridge/api"
	"github.com/forkd/forkd/core/base/label"
)

const startingTagUsage = "snapshot to start from (FORKD_TAG, default " + label.DefaultTag + ")"

func startingTag(given string) string {
	return cmp.Or(given, os.Getenv("FORKD_TAG"), label.DefaultTag)
}

func bindMemoryLimit(cmd *cobra.Command, mebibytes *int64) {
	cmd.Flags().Int64Var(mebibytes, "memory-limit-mib", 0, "the most host memory that it may have of its own")
}

func bindWait(cmd *cobra.Command, wait **float64) {
	cmd.Flags().Var(secondsFlag(wait), "wait-secs", "queue for this long if the quota or the host has no capacity")
}

func bindLifetime(cmd *cobra.Command, ttl, idlePause **float64) {
	cmd.Flags().Var(secondsFlag(ttl), "ttl-secs", "kill it this long from now; 0 is never")
	cmd.Flags().Var(secondsFlag(idlePause), "idle-pause-secs", "pause it after this long without a call; 0 is never")
}

// spawnFlags are shared by the commands that start sandboxes.
type spawnFlags struct {
	// child has the options that a flag sets as they are.
	child              api.ChildOptions
	tag                string
	env, labels        []string
	vcpus              int
	memoryMiB, diskMiB int64
	memoryLimit        int64
	cpuLimit           float64
	diskRate           float64
	diskIOPS           int64
	networkRate        float64
	egress             egressFlags
}

func (f *spawnFlags) bind(cmd *cobra.Command) {
	flags := cmd.Flags()
	flags.StringVar(&f.tag, "tag", "", startingTagUsage)
	flags.StringArrayVarP(&f.env, "env", "e", nil, "set NAME=value, or pass on NAME from here")
	flags.StringArrayVarP(&f.labels, "label", "l", nil, "give it the label key=value")
	flags.BoolVar(&f.child.Cold, "cold", false, "boot from the disk instead of restoring memory")
	flags.IntVar(&f.vcpus, "vcpus", 0, "CPUs, if not the snapshot's")
	flags.Int64Var(&f.memoryMiB, "memory-mib", 0, "memory, if not the snapshot's")
	flags.Int64Var(&f.diskMiB, "disk-mib", 0, "size of the disk, if larger than the snapshot's")
	bindMemoryLimit(cmd, &f.memoryLimit)
	flags.Float64Var(&f.cpuLimit, "cpu-limit", 0, "the most CPUs' worth of time that it may use, such as 0.5")
	bindWait(cmd, &f.child.WaitSecs)
	flags.Float64Var(&f.diskRate, "disk-mib-per-sec", 0, "the most that it may read and write on its disk in a second")
	flags.Int64Var(&f.diskIOPS, "disk-iops", 0, "the most reads and writes of its disk in a second")
	flags.Float64Var(&f.networkRate, "network-mib-per-sec", 0, "the most that its network may carry in a second, in each direction (Firecracker only)")
	bindLifetime(cmd, &f.child.TTLSecs, &f.child.IdlePauseSecs)
	flags.BoolFunc("preemptible", "let it be paused while it is idle, to free memory for others", func(text string) error {
		preemptible, err := strconv.ParseBool(text)
		f.child.Preemptible = &preemptible
		return err
	})
	f.egress.bind(cmd)
	bindVolumes(cmd, &f.child.Volumes)
	bindCheckpoints(cmd, &f.child.Checkpoints)
	flags.Func("self-fork-limit", "let it have this `number` of descendants by forks from inside", func(text string) error {
		limit, err := strconv.Atoi(text)
		if f.child.SelfForkLimit = &limit; err != nil {
			return errors.New("it is not a whole number")
		}
		return nil
	})
	ignoreFlags(cmd, "per-child-netns", "live-fork", "hugepages", "prewarm")
}

// options takes the id of a fork's source, or none.
func (f *spawnFlags) options(ctx context.Context, daemon connection, source string, count int) (api.ChildOptions, error) {
	var envErr, labelsErr, egressErr error
	child := f.child
	child.N, child.MemoryLimitMiB, child.CPULimit = &count, unlessZero(f.memoryLimit), unlessZero(f.cpuLimit)
	child.DiskMiBPerSec, child.DiskIOPS, child.NetworkMiBPerSec = unlessZero(f.diskRate), unlessZero(f.diskIOPS), unlessZero(f.networkRate)
	child.VCPUs, child.MemoryMiB, child.DiskMiB = unlessZero(f.vcpus), unlessZero(f.memoryMiB), unlessZero(f.diskMiB)
	child.Env, envErr = parseEnv(f.env)
	child.Labels, labelsErr = parseLabels(f.labels)
	child.Network, child.Secrets, egressErr = f.egress.options(ctx, daemon, source)
	return child, cmp.Or(envErr, labelsErr, egressErr)
}

func (f *spawnFlags) spawn(ctx context.Context, daemon connection, count int) ([]api.Sandbox, error) {
	options, err := f.options(ctx, daemon, "", count)
	if err != nil {
		return nil, err
	}
	request := api.SpawnRequest{SnapshotTag: startingTag(f.tag), ChildOptions: options}
	return usingSnapshot(ctx, daemon, request.SnapshotTag, func() ([]api.Sandbox, error) { return warnOf(daemon.Spawn(ctx, request)) })
}

func forkCommand() *cobra.Command {
	var flags spawnFlags
	var count, step int
	cmd := &cobra.Command{
		Use: "fork [ID|TAG]", Aliases: []string{"spawn"},
		Short: "Start copies of a sandbox or a snapshot, and print their ids",
		Args: func(cmd *cobra.Command, args []string) error {
			if slices.Contains(args, "") { // an unset variable must not turn a fork into a spawn
				return errors.New("the sandbox's id is empty")
			} else if len(args) > 0 && flags.tag != "" {
				return errors.New("give either a sandbox's id or --tag")
			} else if cmd.Flags().Changed("at") && (len(args) == 0 || step < 1) {
				return errors.New("--at needs a sandbox's id, and the index of a step that `forkd log` shows")
			}
			return cobra.MaximumNArgs(1)(cmd, args)
		},
	}
	flags.bind(cmd)
	cmd.Flags().IntVarP(&count, "n", "n", 1, "how many")
	cmd.Flags().IntVar(&step, "at", 0, "start from the checkpoint before this `step` of its history")
	ignoreValues(cmd, "settle-secs")
	return valueCommand(cmd, func(ctx context.Context, daemon connection, args []string) ([]api.Sandbox, error) {
		id, tag, err := daemon.idOrTag(ctx, strings.Join(args, ""))
		if err != nil {
			return nil, err
		} else if id == "" && step > 0 {
			return nil, usageError("--at needs a sandbox's id, and %.80q is none", tag)
		} else if flags.tag = cmp.Or(tag, flags.tag); id == "" {
			return flags.spawn(ctx, daemon, count)
		}
		options, err := flags.options(ctx, daemon, id, count)
		if err != nil {
			return nil, err
		}
		return warnOf(daemon.ForkAt(ctx, id, step, options))
	}, func(children []api.Sandbox) string { return strings.Join(idsOf(children), "\n") })
}
