package cli

import (
	"context"
	"strings"

	"github.com/spf13/cobra"

	"github.com/forkd/forkd/bridge/api"
	"github.com/forkd/forkd/core/build/template"
)

// templateFlags are those that build and from-image share.
type templateFlags struct {
	tag, kernel        string
	env, labels        []string
	standIns           []string
	noCache, dryRun    bool
	entrypoint         bool
	vcpus              int
	memoryMiB, diskMiB int64
	docker             dockerFlags
	login              loginFlags
}

func (f *templateFlags) bind(cmd *cobra.Command) *cobra.Command {
	flags := cmd.Flags()
	flags.StringVarP(&f.tag, "tag", "t", "", "the snapshot's name; an earlier build of it is replaced")
	flags.StringArrayVarP(&f.env, "env", "e", nil, "set NAME=value, or pass on NAME from here")
	flags.StringArrayVarP(&f.labels, "label", "l", nil, "give the snapshot the label key=value")
	flags.BoolVar(&f.noCache, "no-cache", false, "do every step again")
	flags.BoolVar(&f.entrypoint, "entrypoint", false, "start the image's ENTRYPOINT and CMD as the snapshot's server")
	flags.IntVar(&f.vcpus, "vcpus", 0, "CPUs (default 1)")
	flags.Int64Var(&f.memoryMiB, "memory-mib", 0, "memory (default 512)")
	flags.Int64Var(&f.diskMiB, "disk-mib", 0, "size of the disk, which holds the image and is sparse (default 10240)")
	f.login.bind(cmd)
	return addJSONFlag(cmd)
}

func buildCommand() *cobra.Command {
	var building templateFlags
	var file string
	cmd := &cobra.Command{
		Use: "build [DIR|FILE]", Args: cobra.MaximumNArgs(1),
		Short: "Build a snapshot from a Dockerfile, a Compose file or a template",
		RunE: func(cmd *cobra.Command, args []string) error {
			from, err := findSource(file, strings.Join(args, ""))
			if err != nil {
				return err
			}
			return building.build(cmd, from)
		},
	}
	flags := cmd.Flags()
	flags.StringVarP(&file, "file", "f", "", "the file to build (default: forkd.yaml, .yml, .toml or .json, else Dockerfile, else compose.yaml)")
	flags.BoolVar(&building.dryRun, "dry-run", false, "check the file and print the request that it makes, with no daemon")
	flags.StringArrayVar(&building.standIns, "build-context", nil, "use `NAME=SOURCE` for the image NAME: oci-layout://PATH, snapshot://TAG or docker-image://REFERENCE")
	building.docker.bind(cmd)
	return building.bind(cmd)
}

func fromImageCommand() *cobra.Command {
	var building templateFlags
	var t template.Template
	cmd := &cobra.Command{
		Use: "from-image REFERENCE|LAYOUT|FILE --tag TAG", Args: cobra.ExactArgs(1),
		Short: "Make a snapshot of an OCI image: from a registry, a layout directory, a `docker save` file or a tar of a root",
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
	flags.Int64Var(&building.memoryMiB, "mem-size-mib", 0, "the same as --memory-mib")
	flags.Int64Var(&building.diskMiB, "size-mib", 0, "the same as --disk-mib")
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
		for id := range draft.request.Secrets {
			draft.request.Secrets[id] = nil
		}
		return printJSON(draft.request)
	}
	if err := f.login.addCredentials(ctx, &draft.request, draft.images); err != nil {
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
