package cli

import (
	"context"
	"strings"

	"github.com/spf13/cobra"

	"github.com/forkd/forkd/bridge/api"
	"github.com/forkd/forkd/core/image/oci"
)

// loginFlags give a registry's credentials. No flag takes a secret, since other users can read a command line.
type loginFlags struct {
	username                  string
	passwordStdin, tokenStdin bool
}

func (f *loginFlags) bind(cmd *cobra.Command) {
	flags := cmd.Flags()
	flags.StringVar(&f.username, "username", "", "the registry's user (default: the one that docker login saved)")
	flags.BoolVar(&f.passwordStdin, "password-stdin", false, "read that user's password from standard input")
	flags.BoolVar(&f.tokenStdin, "token-stdin", false, "read a bearer token for the registry from standard input")
	cmd.MarkFlagsRequiredTogether("username", "password-stdin")
	cmd.MarkFlagsMutuallyExclusive("username", "token-stdin")
}

// credentials returns nil for a build that asks no registry, or asks it anonymously.
func (f *loginFlags) credentials(ctx context.Context, reference string) (*api.RegistryAuth, error) {
	const maxSecret = 64 << 10
	if reference == "" {
		return nil, nil
	}
	if !f.passwordStdin && !f.tokenStdin {
		saved, err := oci.DockerCredentials(reference)
		if err != nil || saved == (oci.Credentials{}) {
			return nil, err
		}
		return new(api.RegistryAuth(saved)), nil
	}
	text, err := readInput(ctx, maxSecret+1)
	if err != nil {
		return nil, err
	}
	secret := strings.TrimRight(string(text), "\r\n")
	switch {
	case secret == "" || len(text) > maxSecret:
		return nil, usageError("standard input must have the registry's password or token, of at most 64 KiB")
	case f.tokenStdin:
		return &api.RegistryAuth{Token: secret}, nil
	}
	return &api.RegistryAuth{Username: f.username, Password: secret}, nil
}
