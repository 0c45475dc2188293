package objstore

import (
	"cmp"
	"errors"
	"fmt"
	"io"
	"io/fs"
	"os"
	"path/filepath"
	"strings"

	"gopkg.in/ini.v1"

	"github.com/forkd/forkd/core/config"
	"github.com/forkd/forkd/core/config/document"
	"github.com/forkd/forkd/core/errdefs"
	"github.com/forkd/forkd/core/image/oci"
)

// Access is how a store is reached. The zero value is anonymous.
type Access struct {
	// Endpoint and Region are for S3.
	Endpoint string `json:"endpoint,omitempty"`
	Region   string `json:"region,omitempty"`
	// Key, Secret and Token are S3's access key, secret key and session token, or a registry's user, password and bearer token.
	Key    string `json:"key,omitempty"`
	Secret string `json:"secret,omitempty"`
	Token  string `json:"token,omitempty"`
	// InstanceRole asks the host's metadata service when there is no key.
	InstanceRole bool `json:"instance_role,omitempty"`
}

// Format keeps credentials out of logs and errors.
func (Access) Format(w fmt.State, _ rune) { _, _ = io.WriteString(w, "(credentials)") }

// FindAccess looks in the configuration, then in the environment, then in the files of the aws and docker commands.
func FindAccess(url string, configured config.S3) (Access, error) {
	if reference, ok := strings.CutPrefix(url, "oci://"); ok {
		saved, err := oci.DockerCredentials(reference)
		return Access{Key: saved.Username, Secret: saved.Password, Token: saved.Token}, err
	}
	profile, err := readProfile()
	if err != nil {
		return Access{}, err
	}
	env := func(name string) string { return strings.TrimSpace(os.Getenv(name)) }
	// The three come from one place, since halves of two pairs open nothing.
	access := cmp.Or(
		Access{Key: configured.AccessKeyID, Secret: configured.SecretAccessKey},
		Access{Key: env("AWS_ACCESS_KEY_ID"), Secret: env("AWS_SECRET_ACCESS_KEY"), Token: env("AWS_SESSION_TOKEN")},
		Access{Key: profile["aws_access_key_id"], Secret: profile["aws_secret_access_key"], Token: profile["aws_session_token"]},
	)
	if (access.Key == "") != (access.Secret == "") {
		return Access{}, errdefs.Invalid.Errorf("S3's access key and secret key go together, and only one was found")
	}
	access.Endpoint = cmp.Or(configured.Endpoint, env("AWS_ENDPOINT_URL_S3"), env("AWS_ENDPOINT_URL"), profile["endpoint_url"])
	access.Region = cmp.Or(configured.Region, env("AWS_REGION"), env("AWS_DEFAULT_REGION"), profile["region"])
	access.InstanceRole = configured.InstanceRole != nil && *configured.InstanceRole
	return access, nil
}

// readProfile runs no credential_process.
func readProfile() (map[string]string, error) {
	home, _ := os.UserHomeDir()
	name, values, found := cmp.Or(os.Getenv("AWS_PROFILE"), "default"), map[string]string{}, false
	for _, file := range []string{
		cmp.Or(os.Getenv("AWS_CONFIG_FILE"), filepath.Join(home, ".aws", "config")),
		cmp.Or(os.Getenv("AWS_SHARED_CREDENTIALS_FILE"), filepath.Join(home, ".aws", "credentials")),
	} {
		text, err := document.ReadText(file)
		if errors.Is(err, fs.ErrNotExist) {
			continue
		} else if err != nil {
			return nil, errdefs.Invalid.Errorf("%w", document.Locate(file, err))
		}
		parsed, err := ini.LoadSources(ini.LoadOptions{InsensitiveKeys: true, SpaceBeforeInlineComment: true}, text)
		if err != nil { // the library's error quotes the line
			return nil, errdefs.Invalid.Errorf("%s has a line that is neither [profile] nor key = value", file)
		}
		for _, section := range parsed.Sections() {
			if strings.TrimSpace(strings.TrimPrefix(section.Name(), "profile ")) == name {
				found = true
				for _, key := range section.Keys() {
					values[key.Name()] = key.Value()
				}
			}
		}
	}
	if !found && name != "default" {
		return nil, errdefs.Invalid.Errorf("AWS_PROFILE is %.80q, and neither file of the aws command has that profile", name)
	}
	return values, nil
}
