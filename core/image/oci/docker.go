package oci

import (
	"encoding/json"
	"errors"
	"io/fs"
	"maps"
	"os"
	"path/filepath"
	"slices"
	"strings"

	"github.com/google/go-containerregistry/pkg/authn"
	"github.com/google/go-containerregistry/pkg/name"

	"github.com/forkd/forkd/core/config/document"
	"github.com/forkd/forkd/core/errdefs"
)

// DockerCredentials returns what `docker login` has saved for a reference's registry, or none.
// It reads the file alone: the library's keychain would also run the helper programs that the file names.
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
	var config struct{ Auths map[string]authn.AuthConfig }
	if err == nil {
		err = json.Unmarshal(text, &config)
	}
	if err != nil {
		return Credentials{}, errdefs.Invalid.Errorf("%w", document.Locate(file, err))
	}
	for _, key := range slices.Sorted(maps.Keys(config.Auths)) {
		// A key may be a URL.
		host, _, _ := strings.Cut(strings.TrimPrefix(strings.TrimPrefix(key, "https://"), "http://"), "/")
		if registry, err := name.NewRegistry(host, name.StrictValidation); err == nil && registry.Name() == parsed.Context().RegistryStr() {
			// An entry is empty where a helper program keeps the secret.
			if saved := config.Auths[key]; saved.RegistryToken != "" {
				return Credentials{Token: saved.RegistryToken}, nil
			} else if saved.Username != "" && saved.Password != "" {
				return Credentials{Username: saved.Username, Password: saved.Password}, nil
			}
		}
	}
	return Credentials{}, nil
}
