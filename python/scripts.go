// Package python gives the command line the scripts that it shares with the Python client.
// They are in the client's package because that is also installed without the Go programs.
package python

import _ "embed"

// The two halves of exploring in a git repository.
var (
	//go:embed forkd/git_host.sh
	GitHost string
	//go:embed forkd/git_guest.sh
	GitGuest string
)
