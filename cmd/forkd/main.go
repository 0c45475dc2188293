// Command forkd is the daemon, its built-in plugins and the command line.
package main

import (
	"os"

	"github.com/forkd/forkd/cmd/forkd/internal/cli"
)

func main() { os.Exit(cli.Main()) }
