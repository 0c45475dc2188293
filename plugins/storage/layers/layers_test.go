package layers

import (
	"path/filepath"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/forkd/forkd/core/plugin/conformance"
	"github.com/forkd/forkd/core/plugin/storage"
	"github.com/forkd/forkd/plugins/storage/internal/fusefs"
)

func TestMain(m *testing.M) { conformance.Main(m, func() { storage.Kind.ServeDetached(New) }) }

func needFUSE(t *testing.T) {
	dir := filepath.Join(t.TempDir(), "mount")
	if _, err := fusefs.New(dir, func(string) fusefs.File { return nil }); err != nil {
		t.Skipf("SKIPPED: the layers backend is not tested, since FUSE does not work here: %v", err)
	}
	require.NoError(t, fusefs.Detach(dir))
}

func TestConformance(t *testing.T) {
	needFUSE(t)
	conformance.Storage(t, conformance.Self(t))
}
