package audit

import (
	"os"
	"path/filepath"
	"strings"
	"testing"

	"github.com/stretchr/testify/require"
)

func TestLogKeepsWholeLinesWithinItsLimitAcrossRestarts(t *testing.T) {
	const limit = 1000
	path := filepath.Join(t.TempDir(), "audit.log")
	for range 30 {
		log := New(path, limit)
		log.Write(&Entry{Route: "two\nlines"})
		log.Close()
	}
	for _, name := range []string{path, path + ".1"} {
		content, err := os.ReadFile(name)
		require.NoError(t, err)
		require.NotEmpty(t, content)
		require.LessOrEqual(t, len(content), limit)
		for line := range strings.Lines(string(content)) {
			require.Regexp(t, `^\{.*"two\\nlines".*\}\n$`, line)
		}
	}
}
