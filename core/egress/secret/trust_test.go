package secret

import (
	"context"
	"io"
	"maps"
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/forkd/forkd/core/errdefs"
	"github.com/forkd/forkd/core/guest"
)

type fakeFiles map[string]string

func (f fakeFiles) ReadFile(_ context.Context, target guest.Path, output io.Writer) error {
	content, ok := f[target.Name]
	if !ok {
		return errdefs.NotFound
	}
	_, err := io.WriteString(output, content)
	return err
}

func (f fakeFiles) WriteFile(_ context.Context, target guest.Path, _ uint32, content io.Reader) error {
	data, err := io.ReadAll(content)
	f[target.Name] = string(data)
	return err
}

func TestTrustKeepsTheRootsThatAnImageHas(t *testing.T) {
	vault := NewVault(t.TempDir())
	_, err := vault.Seal(given)
	require.NoError(t, err)
	ours, fedora := vault.keys.AuthorityCert, otherBundles[0]
	env := []string{"REQUESTS_CA_BUNDLE=/own.pem", "GIT_SSL_CAINFO=/missing.pem"}
	for _, c := range []struct{ before, after fakeFiles }{
		{fakeFiles{mainBundle: "roots", "/own.pem": "own"}, fakeFiles{mainBundle: "roots\n" + ours, "/own.pem": "own\n" + ours, anchor: ours}},
		{fakeFiles{fedora: "roots"}, fakeFiles{mainBundle: "roots\n" + ours, fedora: "roots\n" + ours, anchor: ours}},
		{fakeFiles{}, fakeFiles{mainBundle: string(hostRoots()) + "\n" + ours, anchor: ours}},
	} {
		files := maps.Clone(c.before)
		for range 2 {
			require.NoError(t, vault.Trust(t.Context(), files, env))
			assert.Equal(t, c.after, files)
		}
	}
	huge := fakeFiles{mainBundle: strings.Repeat("x", maxBundleBytes+1)}
	assert.ErrorContains(t, vault.Trust(t.Context(), huge, nil), "over the limit")
}
