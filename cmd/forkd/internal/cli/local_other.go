//go:build !(linux && amd64)

package cli

import (
	"errors"

	"github.com/spf13/cobra"

	"github.com/forkd/forkd/core/config"
)

var errNotAHost = errors.New("sandboxes run on x86-64 Linux. Run `forkd start` on such a host, " +
	"open a tunnel with `ssh -N -L 8889:127.0.0.1:8889 HOST`, " +
	"and set FORKD_URL to http://127.0.0.1:8889 and FORKD_TOKEN to the file \"token\" in its data directory")

func hostCommands() (commands []*cobra.Command) {
	for _, verb := range []string{"setup", "serve", "start", "stop", "doctor", "bench"} {
		commands = append(commands, &cobra.Command{
			Use: verb, Hidden: true, DisableFlagParsing: true, RunE: func(*cobra.Command, []string) error { return errNotAHost },
		})
	}
	return commands
}

func connectLocal(*cobra.Command, config.Config, bool) (connection, error) {
	return connection{}, errNotAHost
}

func localToken(config.Config) string { return "" }

func logOfLastDaemon(*cobra.Command) (logReader, error) { return nil, errNotAHost }
