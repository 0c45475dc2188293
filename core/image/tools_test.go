package image

import (
	"path/filepath"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/forkd/forkd/core/base/host"
	"github.com/forkd/forkd/core/errdefs"
)

// plainUser has subordinate ids on a fakeHost.
const plainUser = 4242

func TestFindingAToolNeedsNoPath(t *testing.T) {
	bin := fakeHost(t, "mkfs.ext4")
	t.Setenv("PATH", "")
	_, err := FindFormatter()
	assert.ErrorIs(t, err, errdefs.Unsupported)
	assert.EqualError(t, err, "mkfs.ext4 is not installed: run `sudo apt-get install e2fsprogs`")

	override(t, &host.UsualDirs, []string{bin})
	path, err := FindFormatter()
	require.NoError(t, err)
	assert.Equal(t, filepath.Join(bin, "mkfs.ext4"), path)
}

func TestBareHostGetsOneMessage(t *testing.T) {
	fakeHost(t, "dnf")
	_, err := findBuilder(plainUser + 1)
	assert.ErrorIs(t, err, errdefs.Unsupported)
	assert.ErrorContains(t, err, "`sudo dnf install shadow-utils`")
	assert.ErrorContains(t, err, "/etc/subuid")
}

func TestPlainUserFallsBackToFakechroot(t *testing.T) {
	bin := fakeHost(t, "mmdebstrap", "newuidmap", "newgidmap")
	b, err := findBuilder(plainUser)
	require.NoError(t, err)
	assert.Equal(t, "unshare", b.mode)

	writeScript(t, filepath.Join(bin, "mmdebstrap"), "echo 'E: unshare syscall failed' >&2; exit 1")
	_, err = findBuilder(plainUser)
	assert.ErrorContains(t, err, "allow user and mount namespaces (E: unshare syscall failed)")

	writeScript(t, filepath.Join(bin, "fakechroot"), "")
	writeScript(t, filepath.Join(bin, "fakeroot"), "")
	b, err = findBuilder(plainUser)
	require.NoError(t, err)
	assert.Equal(t, "fakechroot", b.mode)
}

func TestToolsSeeOnlyTheProxySettings(t *testing.T) {
	t.Setenv("SOURCE_DATE_EPOCH", "1")
	t.Setenv("http_proxy", "")
	t.Setenv("HTTP_PROXY", "http://proxy.example")
	assert.Contains(t, toolEnvironment(), "http_proxy=http://proxy.example")
	assert.NotContains(t, toolEnvironment(), "SOURCE_DATE_EPOCH=1")
}
