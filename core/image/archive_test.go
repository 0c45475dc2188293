package image

import (
	"os/exec"
	"path/filepath"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/forkd/forkd/core/base/testenv"
)

func TestEachSystemHasADefaultArchive(t *testing.T) {
	if _, err := exec.LookPath("mmdebstrap"); err != nil {
		testenv.Missing(t, "mmdebstrap is not installed")
	}
	for _, system := range []System{{ID: "debian", Suite: "trixie"}, {ID: "ubuntu", Suite: "noble"}} {
		sources, err := system.sources(t.Context(), "", filepath.Join(t.TempDir(), "empty"))
		require.NoError(t, err)
		require.Len(t, sources, 3)
		require.Regexp(t, `^deb http://\S+/`+system.ID+`(-security)? `+system.Suite+"-security main", sources[2])
	}
}
