package image

import (
	"os"
	"os/exec"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/forkd/forkd/core/base/testenv"
)

func TestEachSystemHasADefaultArchive(t *testing.T) {
	if _, err := exec.LookPath("mmdebstrap"); err != nil {
		testenv.Missing(t, "mmdebstrap is not installed")
	}
	for _, system := range []System{{ID: "debian", Suite: "trixie"}, {ID: "ubuntu", Suite: "noble"}} {
		workspace, err := os.Open(t.TempDir())
		require.NoError(t, err)
		defer workspace.Close()
		sources, err := system.sources(toolbox{workspace: workspace}, "")
		require.NoError(t, err)
		require.Len(t, sources, 3)
		require.Regexp(t, `^deb http://\S+/`+system.ID+`(-security)? `+system.Suite+"-security main", sources[2])
	}
}
