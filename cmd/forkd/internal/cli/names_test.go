//go:build linux && amd64

package cli

import (
	"testing"

	"github.com/spf13/cobra"
	"github.com/spf13/pflag"

	"github.com/forkd/forkd/core/base/testenv"
)

func TestReleasedVerbsAndFlagsStay(t *testing.T) {
	var names []string
	var walk func(*cobra.Command)
	walk = func(cmd *cobra.Command) {
		path := cmd.CommandPath()
		names = append(names, path)
		for _, alias := range cmd.Aliases {
			names = append(names, cmd.Parent().CommandPath()+" "+alias)
		}
		cmd.LocalFlags().VisitAll(func(flag *pflag.Flag) {
			if names = append(names, path+" --"+flag.Name); flag.Shorthand != "" {
				names = append(names, path+" -"+flag.Shorthand)
			}
		})
		for _, below := range cmd.Commands() {
			walk(below)
		}
	}
	walk(newRoot())
	testenv.RequireReleased(t, "testdata/released.txt", names)
}
