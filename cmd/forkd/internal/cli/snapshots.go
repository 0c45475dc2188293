package cli

import (
	"context"
	"errors"
	"fmt"
	"path/filepath"

	"github.com/spf13/cobra"

	"github.com/forkd/forkd/bridge/api"
	"github.com/forkd/forkd/bridge/client"
	"github.com/forkd/forkd/cmd/forkd/internal/local"
)

func imagesCommand() *cobra.Command {
	return addJSONFlag(&cobra.Command{
		Use: "images", Short: "List snapshots", Args: cobra.NoArgs,
		RunE: withDaemon(func(ctx context.Context, cmd *cobra.Command, daemon connection, _ []string) error {
			snapshots, err := daemon.Snapshots(ctx)
			if err != nil {
				return err
			}
			return printTable(cmd, snapshots, "TAG STATUS HYPERVISOR VCPUS MEMORY AGE NOTE", func(s api.Snapshot) []any {
				return []any{s.Tag, s.Status, s.Hypervisor, s.VCPUs, fmt.Sprint(s.MemoryMiB, " MiB"), age(s.CreatedAtUnix), s.Warning}
			})
		}),
	})
}

func snapshotCommand() *cobra.Command {
	var request api.SnapshotRequest
	var vcpus int
	var memoryMiB, diskMiB int64
	var env []string
	cmd := &cobra.Command{
		Use: "snapshot --tag TAG", Short: "Boot a parent, prepare it and save it", Args: cobra.NoArgs,
		Example: "  forkd snapshot --tag tables --vcpus 2 --warm 'table = np.arange(10**6)'",
		RunE: withDaemon(func(ctx context.Context, cmd *cobra.Command, daemon connection, _ []string) (err error) {
			if request.Env, err = parseEnv(env); err != nil {
				return err
			}
			request.VCPUs, request.MemoryMiB, request.DiskMiB = unlessZero(vcpus), unlessZero(memoryMiB), unlessZero(diskMiB)
			request.Kernel, request.RootFS = absolute(request.Kernel), absolute(request.RootFS)
			created, err := firstUse(ctx, daemon, local.Download, func() (api.Snapshot, error) { return daemon.CreateSnapshot(ctx, request) })
			if err != nil {
				return err
			}
			return printValue(cmd, created, created.Tag)
		}),
	}
	flags := cmd.Flags()
	flags.StringVar(&request.Tag, "tag", "", "the snapshot's name")
	flags.IntVar(&vcpus, "vcpus", 0, "processors (default 1)")
	flags.Int64Var(&memoryMiB, "mem-size-mib", 0, "memory (default 512)")
	flags.Int64Var(&diskMiB, "disk-mib", 0, "size of the private disk, which is sparse (default 10240)")
	flags.StringArrayVarP(&env, "env", "e", nil, "set NAME=value, or pass on NAME from here")
	flags.StringArrayVar(&request.Run, "run", nil, "shell command to run first")
	flags.StringVar(&request.Warm, "warm", "", "Python to run in the warm interpreter")
	flags.StringVar(&request.Kernel, "kernel", "", "a kernel on the daemon's host, in place of forkd's")
	flags.StringVar(&request.RootFS, "rootfs", "", "an ext4 image on the daemon's host, in place of the default")
	_ = cmd.MarkFlagRequired("tag")
	ignoreFlags(cmd, "rw")
	ignoreValues(cmd, "tap", "boot-wait-secs")
	return addJSONFlag(cmd)
}

// absolute is needed because the daemon has a working directory of its own.
func absolute(path string) string {
	if resolved, err := filepath.Abs(path); err == nil && path != "" {
		return resolved
	}
	return path
}

func snapshotInfoCommand() *cobra.Command {
	return addJSONFlag(&cobra.Command{
		Use: "snapshot-info TAG", Short: "Show a snapshot's sizes", Args: cobra.ExactArgs(1),
		RunE: withDaemon(func(ctx context.Context, cmd *cobra.Command, daemon connection, args []string) error {
			detail, err := daemon.SnapshotInfo(ctx, args[0])
			if err != nil {
				return err
			}
			return printValue(cmd, detail, fmt.Sprintf("tag:          %s\nmemory:       %s, of which %s is stored\ndevice state: %d bytes\nchain depth:  %d",
				detail.Tag, mebibytes(detail.MemoryLogicalBytes), mebibytes(detail.MemoryPhysicalBytes), detail.VMStateBytes, detail.ChainDepth))
		}),
	})
}

func rmiCommand() *cobra.Command {
	var options client.DeleteOptions
	cmd := &cobra.Command{
		Use: "rmi TAG...", Short: "Delete snapshots; their children run on", Args: cobra.MinimumNArgs(1),
		RunE: withDaemon(func(ctx context.Context, _ *cobra.Command, daemon connection, tags []string) error {
			var errs []error
			for _, tag := range tags {
				errs = append(errs, daemon.DeleteSnapshot(ctx, tag, options))
			}
			return errors.Join(errs...)
		}),
	}
	cmd.Flags().BoolVar(&options.Cascade, "cascade", false, "delete their descendants too")
	cmd.Flags().BoolVar(&options.Force, "force", false, "delete them though they have descendants")
	return cmd
}
