package cli

import (
	"cmp"
	"context"
	"errors"
	"io/fs"
	"strings"

	"github.com/spf13/cobra"

	"github.com/forkd/forkd/bridge/api"
	"github.com/forkd/forkd/bridge/client"
)

func volumeCommand() *cobra.Command {
	cmd := &cobra.Command{
		Use: "volume", Short: "Keep directories that sandboxes share, and that outlive them",
	}
	create := makingVolume("create NAME", "Make an empty volume", oneArg((*client.Client).CreateVolume))
	clone := makingVolume("clone SOURCE NAME", "Make a volume that is a copy of another", func(ctx context.Context, daemon connection, args []string) (api.Volume, error) {
		return daemon.CloneVolume(ctx, args[0], args[1])
	})
	cp := copyCommand("volume", "NAME", func(_ context.Context, daemon connection, name string) (client.Files, error) {
		return daemon.VolumeFiles(name), nil
	})
	cp.Short = "Copy a file or directory to, from or between volumes"
	return parentCommand(cmd, create, clone, volumeListCommand(), cp, volumeDeleteCommand())
}

func makingVolume(use, short string, call daemonCall[api.Volume]) *cobra.Command {
	cmd := &cobra.Command{
		Use: use, Short: short, Args: cobra.ExactArgs(strings.Count(use, " ")),
	}
	return valueCommand(cmd, call, func(volume api.Volume) string { return volume.Name })
}

func volumeListCommand() *cobra.Command {
	return addJSONFlag(&cobra.Command{
		Use: "ls [NAME[:PATH]]", Aliases: []string{"list"}, Short: "List volumes, or a directory in one", Args: cobra.MaximumNArgs(1),
		RunE: withDaemon(func(ctx context.Context, cmd *cobra.Command, daemon connection, args []string) error {
			if len(args) > 0 {
				name, path, _ := strings.Cut(args[0], ":")
				entries, err := daemon.VolumeFiles(name).List(ctx, cmp.Or(path, "/"))
				if err != nil {
					return err
				}
				return printTable(cmd, entries, "NAME TYPE MODE BYTES AGE", func(e api.FileEntry) []any {
					return []any{e.Name, e.Type, fs.FileMode(e.Mode).Perm(), e.Size, age(int64(e.ModifiedUnix))}
				})
			}
			volumes, err := daemon.Volumes(ctx)
			if err != nil {
				return err
			}
			return printTable(cmd, volumes, "NAME SIZE SANDBOXES AGE", func(v api.Volume) []any {
				return []any{v.Name, mebibytes(v.SizeBytes), len(v.Sandboxes), age(v.CreatedAtUnix)}
			})
		}),
	})
}

func volumeDeleteCommand() *cobra.Command {
	return &cobra.Command{
		Use: "rm NAME[:PATH]...", Aliases: []string{"delete"}, Short: "Erase volumes, or files and directories in them", Args: cobra.MinimumNArgs(1),
		RunE: withDaemon(func(ctx context.Context, _ *cobra.Command, daemon connection, args []string) error {
			return forEach(args, func(_ int, arg string) error {
				if name, path, inside := strings.Cut(arg, ":"); inside {
					return daemon.VolumeFiles(name).Remove(ctx, cmp.Or(path, "/"))
				}
				return daemon.DeleteVolume(ctx, arg)
			})
		}),
	}
}

// bindVolumes leaves mounts nil unless the flag is given, so that a fork has its source's.
func bindVolumes(cmd *cobra.Command, mounts *[]api.Mount) {
	cmd.Flags().VarP(flagValue{"mount", func(text string) error { return addMount(mounts, text) }},
		"volume", "v", `mount a volume as NAME:PATH[:ro], or a directory of the daemon's host as /DIR:PATH[:ro]; "none" for a fork without any`)
}

func addMount(mounts *[]api.Mount, text string) error {
	if text == "none" {
		*mounts = []api.Mount{}
		return nil
	}
	parts := strings.Split(text, ":")
	if len(parts) == 2 {
		parts = append(parts, "rw")
	}
	if len(parts) != 3 || (parts[2] != "ro" && parts[2] != "rw") {
		return errors.New("it is not like data:/data or data:/data:ro")
	}
	mount := api.Mount{Name: parts[0], Path: parts[1], ReadOnly: parts[2] == "ro"}
	if strings.Contains(mount.Name, "/") || strings.HasPrefix(mount.Name, ".") {
		mount.Name, mount.HostPath = "", mount.Name
	}
	*mounts = append(*mounts, mount)
	return nil
}
