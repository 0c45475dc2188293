package cli

import (
	"cmp"
	"context"
	"fmt"
	"os"
	"path/filepath"
	"strings"

	"github.com/spf13/cobra"

	"github.com/forkd/forkd/bridge/api"
	"github.com/forkd/forkd/core/build/template"
)

// templateFlags are those that build and from-image share.
type templateFlags struct {
	tag, kernel     string
	env, labels     []string
	noCache, dryRun bool
	login           loginFlags
}

func (f *templateFlags) bind(cmd *cobra.Command) *cobra.Command {
	flags := cmd.Flags()
	flags.StringVarP(&f.tag, "tag", "t", "", "the snapshot's name; an earlier build of it is replaced")
	flags.StringArrayVarP(&f.env, "env", "e", nil, "set NAME=value, or pass on NAME from here")
	flags.StringArrayVarP(&f.labels, "label", "l", nil, "give the snapshot the label key=value")
	flags.BoolVar(&f.noCache, "no-cache", false, "do every step again")
	f.login.bind(cmd)
	return addJSONFlag(cmd)
}

func buildCommand() *cobra.Command {
	var building templateFlags
	var file string
	cmd := &cobra.Command{
		Use: "build [DIR|FILE]", Short: "Build a snapshot from a template file, repeating only the steps that changed", Args: cobra.MaximumNArgs(1),
		Example: "  forkd build --tag app\n  forkd build -f ci/forkd.yaml",
		RunE: func(cmd *cobra.Command, args []string) error {
			if file != "" && len(args) > 0 {
				return usageError("give either --file or an argument: the files to copy are those beside the template")
			}
			path, err := findTemplate(cmp.Or(file, strings.Join(args, ""), "."))
			if err != nil {
				return err
			}
			loaded, err := template.Load(path)
			if err != nil {
				return err
			}
			return building.build(cmd, source{loaded, path, filepath.Dir(path)})
		},
	}
	cmd.Flags().StringVarP(&file, "file", "f", "", "the template (default: forkd.yaml, .yml, .toml or .json)")
	cmd.Flags().BoolVar(&building.dryRun, "dry-run", false, "check the template and print the request that it makes, with no daemon")
	return building.bind(cmd)
}

func findTemplate(path string) (string, error) {
	if info, err := os.Stat(path); err != nil || !info.IsDir() {
		return path, nil //nolint:nilerr // reading it names the cause
	}
	for _, name := range template.FileNames {
		if _, err := os.Stat(filepath.Join(path, name)); err == nil {
			return filepath.Join(path, name), nil
		}
	}
	return "", fmt.Errorf("the directory %s has no template (%s): write one, or name it with --file", path, strings.Join(template.FileNames, ", "))
}

func fromImageCommand() *cobra.Command {
	var building templateFlags
	var t template.Template
	cmd := &cobra.Command{
		Use: "from-image REFERENCE|LAYOUT|FILE --tag TAG", Args: cobra.ExactArgs(1),
		Short:   "Make a snapshot of an OCI image: from a registry, a layout directory or a `docker save` file",
		Example: "  forkd from-image python:3.12-slim --tag py312\n  forkd from-image ./app.tar --tag app",
		RunE: func(cmd *cobra.Command, args []string) error {
			if t.Image = args[0]; t.Image == "" {
				return usageError("the image's name is empty")
			}
			return building.build(cmd, source{Template: t, dir: "."})
		},
	}
	building.bind(cmd)
	flags := cmd.Flags()
	flags.StringVar(&t.ImageName, "image-name", "", "which image, if the layout or the file has several")
	flags.StringSliceVar(&t.Packages, "extra", nil, "a Debian package to add")
	flags.StringVar(&t.Warm, "warm", "", "Python to run in the warm interpreter")
	flags.IntVar(&t.VCPUs, "vcpus", 0, "CPUs (default 1)")
	flags.Int64Var(&t.MemoryMiB, "mem-size-mib", 0, "memory (default 512)")
	flags.Int64Var(&t.DiskMiB, "disk-mib", 0, "size of the disk, which holds the image and is sparse (default 10240)")
	flags.Int64Var(&t.DiskMiB, "size-mib", 0, "the same as --disk-mib")
	flags.StringVar(&building.kernel, "kernel", "", "a kernel on the daemon's host, in place of forkd's")
	ignoreValues(cmd, "tap", "cache")
	requireFlags(cmd, "tag")
	return cmd
}

func buildLogCommand() *cobra.Command {
	cmd := command("build-log TAG", "Follow the log of a tag's latest build")
	return valueCommand(cmd, func(ctx context.Context, daemon connection, args []string) (api.Snapshot, error) {
		return daemon.FollowBuild(ctx, args[0], buildLog{})
	}, tagOf)
}

func (f *templateFlags) build(cmd *cobra.Command, from source) error {
	ctx := cmd.Context()
	// All that can be wrong here is found before a daemon is started, or anything is sent.
	draft, err := f.draft(from)
	if err != nil {
		return err
	}
	defer draft.close()
	if f.dryRun {
		if err := draft.complete(ctx, digestOnly); err != nil {
			return err
		}
		return printJSON(draft.request)
	}
	if draft.request.RegistryAuth, err = f.login.credentials(ctx, draft.request.Image); err != nil {
		return err
	}
	daemon, err := connect(cmd, true)
	if err != nil {
		return err
	}
	if err := draft.complete(ctx, daemon.Upload); err != nil {
		return err
	}
	built, err := usingSnapshot(ctx, daemon, draft.request.From, func() (api.Snapshot, error) { return followBuild(ctx, daemon, draft.request) })
	if err != nil {
		return err
	}
	return printValue(cmd, built, built.Tag)
}
