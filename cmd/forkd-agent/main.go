// Command forkd-agent is PID 1 of every forkd guest. It is of no use on a host.
package main

import (
	"fmt"
	"os"

	"github.com/forkd/forkd/core/guest/agent"
)

func main() {
	if err := agent.Main(); err != nil {
		fmt.Fprintln(os.Stderr, "forkd-agent:", err)
		os.Exit(1)
	}
}
