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

// addCredentials gives a build the login from the flags, or else those that Docker has for the registries of its images.
func (f *loginFlags) addCredentials(ctx context.Context, request *api.SnapshotRequest, images []string) (err error) {
	if len(images) > 0 && (f.passwordStdin || f.tokenStdin) {
		request.RegistryAuth, err = f.read(ctx)
		return err
	}
	request.RegistryAuths = map[string]api.RegistryAuth{}
	for _, image := range images {
		saved, err := oci.DockerCredentials(image)
		if err != nil {
			return err
		} else if saved != (oci.Credentials{}) {
			request.RegistryAuths[oci.RegistryOf(image)] = api.RegistryAuth(saved)
		}
	}
	return nil
}

func (f *loginFlags) read(ctx context.Context) (*api.RegistryAuth, error) {
	const maxSecret = 64 << 10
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
