package host

import (
	"os"
	"path/filepath"
	"testing"

	"github.com/stretchr/testify/require"
)

func TestTheTightestGroupAboveBoundsTheHeadroom(t *testing.T) {
	for _, files := range []memoryFiles{unifiedMemory, legacyMemory} {
		files.mount = t.TempDir()
		require.NoError(t, os.MkdirAll(filepath.Join(files.mount, "service/daemon"), 0o700))
		for name, content := range map[string]string{
			"service/daemon/" + files.limit: "max\n",
			"service/" + files.limit:        "1000\n",
			"service/" + files.usage:        "900\n",
			"service/memory.stat":           "anon 600\n" + files.statPrefix + "active_file 100\n" + files.statPrefix + "inactive_file 200\n",
		} {
			require.NoError(t, os.WriteFile(filepath.Join(files.mount, name), []byte(content), 0o600))
		}
		available, total := files.bound("/service/daemon", 5000, 8000)
		require.Equal(t, [2]int64{400, 1000}, [2]int64{available, total})
	}
}
