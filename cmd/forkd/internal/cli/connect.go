package cli

import (
	"cmp"
	"context"
	"errors"
	"net/url"
	"os"
	"strings"

	"github.com/spf13/cobra"

	"github.com/forkd/forkd/bridge/api"
	"github.com/forkd/forkd/bridge/client"
	"github.com/forkd/forkd/core/base/label"
	"github.com/forkd/forkd/core/config"
	"github.com/forkd/forkd/core/errdefs"
)

var errNoDaemon = errors.New("no daemon is running")

func loadConfig(cmd *cobra.Command) (config.Config, error) {
	file, _ := cmd.Flags().GetString("config")
	return config.Load(file, cmd.Flags())
}

func flagOrEnv(cmd *cobra.Command, flag, variable string) string {
	value, _ := cmd.Flags().GetString(flag)
	return strings.TrimSpace(cmp.Or(value, os.Getenv(variable)))
}

func givenURL(cmd *cobra.Command) string   { return flagOrEnv(cmd, "daemon-url", "FORKD_URL") }
func givenToken(cmd *cobra.Command) string { return flagOrEnv(cmd, "daemon-token", "FORKD_TOKEN") }

// connection is the daemon that a command calls.
type connection struct {
	*client.Client
	// prepare is nil unless the daemon is a local one whose data directory is ours to set up.
	prepare func(context.Context, need) error
	// listed spares a command that is given many prefixes a call for each.
	listed *[]api.Sandbox
}

// need is what a call wants of the data directory.
type need int

const (
	needsImage need = iota
	needsDefaultSnapshot
)

// withDaemon makes a command's body that calls the daemon, starting a local one if none is named and none answers.
// The body gets the whole id wherever the usage line has ID.
func withDaemon(run func(ctx context.Context, cmd *cobra.Command, daemon connection, args []string) error) func(*cobra.Command, []string) error {
	return func(cmd *cobra.Command, args []string) error {
		daemon, err := connect(cmd, true)
		for i := 0; i < len(args) && err == nil; i++ {
			if i == cmd.ArgsLenAtDash() && strings.Contains(cmd.Use, "-- ") {
				break // the guest's command begins
			} else if operandAt(cmd, i) == "ID" {
				args[i], err = daemon.wholeID(cmd.Context(), args[i])
			}
		}
		if err != nil {
			return err
		}
		return run(cmd.Context(), cmd, daemon, args)
	}
}

func connect(cmd *cobra.Command, mayStart bool) (daemon connection, err error) {
	cfg, err := loadConfig(cmd)
	if err != nil {
		return daemon, err
	}
	if address := givenURL(cmd); address != "" {
		daemon.Client, err = clientOf(cmd, cfg, address)
	} else {
		daemon, err = connectLocal(cmd, cfg, mayStart)
	}
	daemon.listed = new([]api.Sandbox)
	return daemon, err
}

// clientOf sends the data directory's token to no other host.
func clientOf(cmd *cobra.Command, cfg config.Config, address string) (*client.Client, error) {
	token := givenToken(cmd)
	if parsed, err := url.Parse(address); token == "" && err == nil && client.IsLoopback(parsed.Host) {
		token = localToken(cfg) // without one, the daemon says what is missing
	}
	return client.New(address, token)
}

// firstUse runs call, and again after preparing a local daemon that lacks what it needs.
func firstUse[Reply any](ctx context.Context, daemon connection, wanted need, call func() (Reply, error)) (Reply, error) {
	reply, err := call()
	if daemon.prepare == nil || (!errors.Is(err, errdefs.NotFound) && !errors.Is(err, errdefs.Conflict)) {
		return reply, err
	}
	if err := daemon.prepare(ctx, wanted); err != nil {
		return reply, err
	}
	return call()
}

// usingSnapshot runs a call that needs the snapshot tag, and makes the default one on first use.
func usingSnapshot[Reply any](ctx context.Context, daemon connection, tag string, call func() (Reply, error)) (Reply, error) {
	shown := func() (Reply, error) { return showingBuild(ctx, daemon, tag, call) }
	if tag != label.DefaultTag {
		return shown()
	}
	return firstUse(ctx, daemon, needsDefaultSnapshot, shown)
}
