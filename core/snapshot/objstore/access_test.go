package objstore

import (
	"fmt"
	"os"
	"path/filepath"
	"strings"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/forkd/forkd/core/config"
	"github.com/forkd/forkd/core/errdefs"
)

func withFiles(t *testing.T, credentials, settings string) {
	for _, entry := range os.Environ() {
		if name, _, _ := strings.Cut(entry, "="); strings.HasPrefix(name, "AWS_") {
			t.Setenv(name, "")
		}
	}
	home := t.TempDir()
	t.Setenv("HOME", home)
	require.NoError(t, os.Mkdir(filepath.Join(home, ".aws"), 0o700))
	require.NoError(t, os.WriteFile(filepath.Join(home, ".aws", "credentials"), []byte(credentials), 0o600))
	require.NoError(t, os.WriteFile(filepath.Join(home, ".aws", "config"), []byte(settings), 0o600))
}

func find(t *testing.T, configured config.S3) [3]string {
	access, err := FindAccess("s3://bucket/name", configured)
	require.NoError(t, err)
	require.False(t, access.InstanceRole)
	require.NotContains(t, fmt.Sprintf("%+v %#v", access, access), access.Secret)
	return [3]string{access.Key, access.Secret, access.Region}
}

func TestConfigurationBeatsVariablesWhichBeatFiles(t *testing.T) {
	withFiles(t, "[default]\naws_access_key_id=a\naws_secret_access_key=secret-a\n[work]\naws_access_key_id=b\naws_secret_access_key=secret-b\n", "[profile work]\nregion = north\n")
	require.Equal(t, [3]string{"a", "secret-a", ""}, find(t, config.S3{}))
	t.Setenv("AWS_PROFILE", "work")
	require.Equal(t, [3]string{"b", "secret-b", "north"}, find(t, config.S3{}))
	t.Setenv("AWS_ACCESS_KEY_ID", "c")
	_, err := FindAccess("s3://bucket/name", config.S3{})
	require.ErrorContains(t, err, "only one was found")
	t.Setenv("AWS_SECRET_ACCESS_KEY", "secret-c\n")
	require.Equal(t, [3]string{"c", "secret-c", "north"}, find(t, config.S3{}))
	require.Equal(t, [3]string{"d", "secret-d", "south"}, find(t, config.S3{AccessKeyID: "d", SecretAccessKey: "secret-d", Region: "south"}))
	t.Setenv("AWS_PROFILE", "holiday")
	_, err = FindAccess("s3://bucket/name", config.S3{})
	require.ErrorContains(t, err, "holiday")
}

func TestCredentialsAsPeopleSaveThem(t *testing.T) {
	for _, text := range []string{
		"\ufeff[default]\r\naws_access_key_id = a\r\naws_secret_access_key = b+/#c\r\n",
		"# mine\n\n[ default ]\nAWS_ACCESS_KEY_ID = \"a\"  \n\naws_secret_access_key\t=\tb+/#c # old",
	} {
		withFiles(t, text, "[default]\ns3 =\n  max_concurrent_requests = 20\n")
		require.Equal(t, [3]string{"a", "b+/#c", ""}, find(t, config.S3{}), text)
	}
	withFiles(t, "[default]\nmy-secret-on-its-own\n", "")
	_, err := FindAccess("s3://bucket/name", config.S3{})
	require.ErrorContains(t, err, "credentials has a line")
	require.NotContains(t, err.Error(), "my-secret")
}

func TestMalformedURLsAreRefused(t *testing.T) {
	for _, url := range []string{"", "bucket/name", "https://host/name", "s3://bucket", "s3://bucket/a/../b", "s3://bucket/a/", "s3://key:secret@bucket/a", "oci://", "oci://host/UPPER:v1"} {
		_, err := Open(url, Access{})
		require.ErrorIs(t, err, errdefs.Invalid, url)
		require.NotContains(t, err.Error(), "secret")
	}
}
