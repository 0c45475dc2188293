//go:build linux && amd64

package cli

import (
	"context"
	"fmt"

	"github.com/spf13/cobra"

	"github.com/forkd/forkd/bridge/api"
	"github.com/forkd/forkd/cmd/forkd/internal/local"
	"github.com/forkd/forkd/core/base/fsutil"
	"github.com/forkd/forkd/core/config"
	"github.com/forkd/forkd/core/config/datadir"
)

func connectLocal(cmd *cobra.Command, cfg config.Config, mayStart bool) (daemon connection, err error) {
	found, err := findLocal(cmd, cfg, mayStart)
	if err != nil {
		return daemon, err
	}
	if found.TokenFile != "" {
		daemon.prepare = func(ctx context.Context, wanted need) error {
			if wanted == needsImage {
				return local.Download(ctx, cfg, note)
			}
			return local.Setup(ctx, cfg, note)
		}
	}
	daemon.Client, err = found.Client(givenToken(cmd))
	return daemon, err
}

// findLocal fails with errNoDaemon if none runs and none may be started.
func findLocal(cmd *cobra.Command, cfg config.Config, mayStart bool) (*local.Daemon, error) {
	if found := local.Find(cmd.Context(), cfg, givenToken(cmd) != ""); found != nil {
		return found, nil
	} else if !mayStart {
		return nil, errNoDaemon
	}
	var serveArgs []string
	for _, name := range []string{"config", "data-dir", "listen"} {
		if flag := cmd.Flags().Lookup(name); flag != nil && flag.Changed {
			serveArgs = append(serveArgs, "--"+name+"="+flag.Value.String())
		}
	}
	started, err := local.Start(cmd.Context(), cfg, serveArgs, note)
	if err == nil {
		note("started a daemon at " + started.URL + "; `forkd stop` ends it")
	}
	return started, err
}

func localToken(cfg config.Config) string {
	token, _ := datadir.ReadToken(cfg.DataDir)
	return token
}

func logOfLastDaemon(cmd *cobra.Command) (logReader, error) {
	cfg, err := loadConfig(cmd)
	if err != nil {
		return nil, err
	}
	path := datadir.LogPath(cfg.DataDir)
	if !fsutil.Exists(path) {
		return nil, fmt.Errorf("%w, and none has left a log in %s. For the service, run: journalctl -u forkd", errNoDaemon, cfg.DataDir)
	}
	note("no daemon is running; this is " + path)
	return func(offset int64) (api.Log, error) {
		text, end, err := fsutil.ReadTail(path, offset, api.MaxLogBytes)
		return api.Log{Text: string(text), Offset: end}, err
	}, nil
}
