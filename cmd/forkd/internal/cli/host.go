//go:build linux && amd64

package cli

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"time"

	"github.com/spf13/cobra"

	"github.com/forkd/forkd/bridge/api"
	"github.com/forkd/forkd/bridge/client"
	"github.com/forkd/forkd/cmd/forkd/internal/local"
	"github.com/forkd/forkd/core/base/fsutil"
	"github.com/forkd/forkd/core/config"
	"github.com/forkd/forkd/core/engine"
	"github.com/forkd/forkd/core/image"
)

func hostCommands() []*cobra.Command {
	return []*cobra.Command{setupCommand(), serveCommand(), startCommand(), stopCommand(), doctorCommand(), benchCommand(), pluginCommand()}
}

// hostCommand makes a command that takes no arguments and acts on this host.
func hostCommand(use, short string, run func(*cobra.Command, config.Config) error) *cobra.Command {
	return &cobra.Command{Use: use, Short: short, Args: cobra.NoArgs, RunE: func(cmd *cobra.Command, _ []string) error {
		cfg, err := loadConfig(cmd)
		if err != nil {
			return err
		}
		return run(cmd, cfg)
	}}
}

func addListenFlag(cmd *cobra.Command) *cobra.Command {
	cmd.Flags().String("listen", "", "address to listen on (FORKD_LISTEN, default 127.0.0.1:8889)")
	return cmd
}

func setupCommand() *cobra.Command {
	var downloadOnly, firecrackerOnly bool
	var templates []string
	cmd := hostCommand("setup", "Prepare the data directory: VMM, kernel, image and the snapshot \"python\"", func(cmd *cobra.Command, cfg config.Config) error {
		prepare, began := local.Setup, time.Now()
		if firecrackerOnly {
			_, err := image.EnsureFirecracker(cmd.Context(), cfg.DataDir, cfg.FirecrackerReleases, note)
			return err
		} else if downloadOnly {
			prepare = local.Download
		}
		if err := prepare(cmd.Context(), cfg, note, templates...); err != nil {
			return err
		}
		note(fmt.Sprintf("%s is ready (%s)", cfg.DataDir, time.Since(began).Round(100*time.Millisecond)))
		return nil
	})
	cmd.Flags().BoolVar(&downloadOnly, "download-only", false, "do only what needs the internet, and boot nothing")
	cmd.Flags().BoolVar(&firecrackerOnly, "firecracker-only", false, "download only Firecracker, also on a host that cannot run it")
	cmd.Flags().StringSliceVar(&templates, "template", nil, "also download the packages of a template that comes with forkd")
	return cmd
}

func serveCommand() *cobra.Command {
	return addListenFlag(hostCommand("serve", "Run the daemon in the foreground", func(cmd *cobra.Command, cfg config.Config) error {
		err := local.Serve(cmd.Context(), cfg)
		if errors.Is(err, fsutil.ErrLocked) {
			return exitError{local.ExitBusy, err}
		}
		return err
	}))
}

func startCommand() *cobra.Command {
	cmd := addJSONFlag(addListenFlag(hostCommand("start", "Start the daemon in the background unless it runs, and print its URL",
		func(cmd *cobra.Command, cfg config.Config) error {
			daemon, err := findLocal(cmd, cfg, true)
			if err != nil {
				return err
			}
			return printValue(cmd, daemon, daemon.URL)
		})))
	return forNoSandbox(cmd, "`forkd resume ID` or `forkd restart ID`")
}

func stopCommand() *cobra.Command {
	var kill, pause bool
	cmd := hostCommand("stop", "End the local daemon; its sandboxes run on for the next one", func(cmd *cobra.Command, cfg config.Config) error {
		ctx := cmd.Context()
		daemon, err := findLocal(cmd, cfg, (kill || pause) && engine.HasInstances(cfg.DataDir)) // only a daemon can end them
		if errors.Is(err, errNoDaemon) {
			note("no daemon is running on " + cfg.DataDir)
			return nil
		} else if err != nil {
			return err
		}
		token := ""
		if daemon.TokenFile == "" {
			token = givenToken(cmd)
		}
		c, err := daemon.Client(token)
		if err != nil {
			return err
		}
		sandboxes, err := ownSandboxes(ctx, c)
		if err == nil && kill {
			err = killAll(ctx, c, idsOf(sandboxes))
		} else if err == nil && pause {
			err = pauseAll(ctx, c, sandboxes)
		}
		if err != nil {
			return err
		}
		if err := c.StopDaemon(ctx); err != nil {
			return err
		}
		if !kill && len(sandboxes) > 0 {
			note(fmt.Sprintf("sandboxes left for the next daemon: %d; `forkd stop --kill` ends them", len(sandboxes)))
		}
		return daemon.AwaitExit(ctx)
	})
	cmd.Flags().BoolVar(&kill, "kill", false, "kill all its sandboxes first")
	cmd.Flags().BoolVar(&pause, "pause", false, "pause all its sandboxes first, so that they outlast a reboot")
	cmd.MarkFlagsMutuallyExclusive("kill", "pause")
	return forNoSandbox(cmd, "`forkd pause ID` or `forkd kill ID`")
}

// forNoSandbox is for the daemon's verbs that Docker has for containers.
func forNoSandbox(cmd *cobra.Command, instead string) *cobra.Command {
	cmd.Args = func(_ *cobra.Command, args []string) error {
		if len(args) > 0 {
			return fmt.Errorf("%s is for the daemon. For a sandbox, use %s", cmd.Name(), instead)
		}
		return nil
	}
	return cmd
}

// ownSandboxes leaves out those of a cluster's other nodes.
func ownSandboxes(ctx context.Context, c *client.Client) ([]api.Sandbox, error) {
	sandboxes, err := c.Sandboxes(ctx)
	if err != nil || !slices.ContainsFunc(sandboxes, func(s api.Sandbox) bool { return s.Node != "" }) {
		return sandboxes, err
	}
	nodes, err := c.Nodes(ctx)
	return slices.DeleteFunc(sandboxes, func(s api.Sandbox) bool {
		return !slices.ContainsFunc(nodes, func(n api.Node) bool { return n.Self && n.Name == s.Node })
	}), err
}

func pauseAll(ctx context.Context, c *client.Client, sandboxes []api.Sandbox) error {
	running := slices.DeleteFunc(slices.Clone(sandboxes), func(s api.Sandbox) bool { return s.State != "running" })
	return forEach(idsOf(running), func(_ int, id string) error {
		_, err := c.Pause(ctx, id)
		return err
	})
}

func pluginCommand() *cobra.Command {
	return &cobra.Command{
		Use: "plugin KIND NAME", Short: "Serve a built-in backend to the daemon", Hidden: true, Args: cobra.ExactArgs(2),
		RunE: func(_ *cobra.Command, args []string) error { return local.ServePlugin(args[0], args[1]) },
	}
}
