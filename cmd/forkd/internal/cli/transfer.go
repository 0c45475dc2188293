package cli

import (
	"context"
	"fmt"
	"os"

	"github.com/spf13/cobra"

	"github.com/forkd/forkd/bridge/api"
	"github.com/forkd/forkd/core/snapshot/objstore"
)

func pushCommand() *cobra.Command {
	var tag string
	var verify bool
	cmd := &cobra.Command{
		Use: "push URL --tag TAG", Short: "Store a snapshot in S3 or a registry, and print the URL", Args: cobra.ExactArgs(1),
	}
	cmd.Flags().StringVar(&tag, "tag", "", "the snapshot")
	cmd.Flags().BoolVar(&verify, "verify", false, "read back what the store has, and send again what is damaged")
	requireFlags(cmd, "tag")
	return valueCommand(cmd, func(ctx context.Context, daemon connection, args []string) (api.TransferEvent, error) {
		return transfer(cmd, args[0], "sent", func(access *api.StoreAccess, progress func(api.TransferEvent)) (api.TransferEvent, error) {
			return daemon.Push(ctx, tag, api.PushRequest{URL: args[0], Access: access, Verify: verify}, progress)
		})
	}, func(api.TransferEvent) string { return cmd.Flags().Arg(0) })
}

func pullCommand() *cobra.Command {
	var request api.PullRequest
	cmd := command("pull URL", "Add a snapshot from S3 or a registry, and print its tag")
	cmd.Flags().StringVar(&request.Tag, "tag", "", "the snapshot's name (default: the one that it was pushed from)")
	cmd.Flags().BoolVar(&request.Replace, "force", false, "replace a snapshot of that name")
	cmd.Flags().BoolVar(&request.Lazy, "lazy", false, "with the memory backend uffd, end before the memory has arrived")
	return printing(cmd, func(ctx context.Context, daemon connection, args []string) (api.TransferEvent, error) {
		return transfer(cmd, args[0], "fetched", func(access *api.StoreAccess, progress func(api.TransferEvent)) (api.TransferEvent, error) {
			request.URL, request.Access = args[0], access
			return daemon.Pull(ctx, request, progress)
		})
	}, func(done api.TransferEvent) error {
		warn(done.Snapshot.Tag, done.Snapshot.Warning)
		return printValue(cmd, done, done.Snapshot.Tag)
	})
}

// ownAccess returns the caller's own credentials for a store, or nil if it has none.
func ownAccess(cmd *cobra.Command, url string) (*api.StoreAccess, error) {
	cfg, err := loadConfig(cmd)
	if err != nil {
		return nil, err
	}
	own, err := objstore.FindAccess(url, cfg.S3)
	if err != nil || (own.Key == "" && own.Token == "" && (own.Endpoint == "" || own.InstanceRole)) {
		return nil, err
	}
	return &api.StoreAccess{Endpoint: own.Endpoint, Region: own.Region, Key: own.Key, Secret: own.Secret, Token: own.Token}, nil
}

// transfer shows the progress.
func transfer(cmd *cobra.Command, url, verb string, run func(*api.StoreAccess, func(api.TransferEvent)) (api.TransferEvent, error)) (done api.TransferEvent, err error) {
	access, err := ownAccess(cmd, url)
	if err != nil {
		return done, err
	}
	show := func(text string) {
		if isTerminal(os.Stderr) {
			fmt.Fprintf(os.Stderr, "\r%-60s\r", text)
		}
	}
	done, err = run(access, func(now api.TransferEvent) {
		show(fmt.Sprintf("%s of %s, %s %s", mebibytes(now.DoneBytes), mebibytes(now.TotalBytes), mebibytes(now.MovedBytes), verb))
	})
	if show(""); err == nil {
		note(verb + " " + mebibytes(done.MovedBytes))
	}
	return done, err
}
