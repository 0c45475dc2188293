package oci

import (
	"cmp"
	"encoding/json"
	"errors"
	"io/fs"
	"maps"
	"os"
	"os/exec"
	"path/filepath"
	"slices"
	"strings"

	"github.com/docker/docker-credential-helpers/client"
	"github.com/docker/docker-credential-helpers/credentials"
	"github.com/google/go-containerregistry/pkg/authn"
	"github.com/google/go-containerregistry/pkg/name"

	"github.com/forkd/forkd/core/config/document"
	"github.com/forkd/forkd/core/errdefs"
)

// DockerCredentials returns what `docker login` has saved for a reference's registry, or none.
// The library's keychain would fail where the file names a helper that is not installed, as a copy from another machine does.
func DockerCredentials(reference string) (Credentials, error) {
	parsed, err := parseReference(reference)
	if err != nil {
		return Credentials{}, err
	}
	dir := os.Getenv("DOCKER_CONFIG")
	if dir == "" {
		home, _ := os.UserHomeDir()
		dir = filepath.Join(home, ".docker")
	}
	file := filepath.Join(dir, "config.json")
	text, err := document.ReadText(file)
	if errors.Is(err, fs.ErrNotExist) || (err == nil && len(text) == 0) {
		return Credentials{}, nil
	}
	var config struct {
		Auths       map[string]authn.AuthConfig
		CredsStore  string
		CredHelpers map[string]string
	}
	if err == nil {
		err = json.Unmarshal(text, &config)
	}
	if err != nil {
		return Credentials{}, errdefs.Invalid.Errorf("%w", document.Locate(file, err))
	}
	server := parsed.Context().RegistryStr()
	if server == name.DefaultRegistry {
		server = authn.DefaultAuthKey
	}
	if helper := cmp.Or(config.CredHelpers[server], config.CredHelpers[parsed.Context().RegistryStr()], config.CredsStore); helper != "" {
		if found, err := askHelper(helper, server); err != nil || found != (Credentials{}) {
			return found, err
		}
	}
	for _, key := range slices.Sorted(maps.Keys(config.Auths)) {
		// A key may be a URL.
		host, _, _ := strings.Cut(strings.TrimPrefix(strings.TrimPrefix(key, "https://"), "http://"), "/")
		if registry, err := name.NewRegistry(host, name.StrictValidation); err == nil && registry.Name() == parsed.Context().RegistryStr() {
			// An entry is empty where a helper program keeps the secret.
			if saved := config.Auths[key]; saved.RegistryToken != "" {
				return Credentials{Token: saved.RegistryToken}, nil
			} else if saved.IdentityToken != "" {
				return Credentials{IdentityToken: saved.IdentityToken}, nil
			} else if saved.Username != "" && saved.Password != "" {
				return Credentials{Username: saved.Username, Password: saved.Password}, nil
			}
		}
	}
	return Credentials{}, nil
}

// askHelper gives nothing if the helper is not installed, or has nothing for the server.
func askHelper(helper, server string) (Credentials, error) {
	program, err := exec.LookPath("docker-credential-" + helper)
	if err != nil {
		return Credentials{}, nil //nolint:nilerr // a public image needs none
	}
	found, err := client.Get(client.NewShellProgramFunc(program), server)
	switch {
	case credentials.IsErrCredentialsNotFound(err):
		return Credentials{}, nil
	case err != nil:
		return Credentials{}, errdefs.Invalid.Errorf("docker-credential-%s, for %s: %.500s", helper, server, err.Error())
	case found.Username == "<token>":
		return Credentials{IdentityToken: found.Secret}, nil
	}
	return Credentials{Username: found.Username, Password: found.Secret}, nil
}
