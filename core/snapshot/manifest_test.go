package snapshot

import (
	"encoding/json"
	"os"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/forkd/forkd/core/errdefs"
)

func goldenManifest(t testing.TB) []byte {
	data, err := os.ReadFile("testdata/manifest-1.json")
	require.NoError(t, err)
	return data
}

func TestAManifestOfFormatOneLosesNothing(t *testing.T) {
	manifest, err := parseManifest(goldenManifest(t), "golden")
	require.NoError(t, err)
	again, err := json.Marshal(manifest)
	require.NoError(t, err)
	require.JSONEq(t, string(goldenManifest(t)), string(again))
}

func TestANewerManifestIsRefusedWhateverItsFields(t *testing.T) {
	_, err := parseManifest([]byte(`{"format": 2, "layers": 7}`), "newer")
	require.ErrorIs(t, err, errdefs.Unsupported)
}

func FuzzManifest(f *testing.F) {
	f.Add(goldenManifest(f))
	f.Fuzz(func(t *testing.T, data []byte) {
		manifest, err := parseManifest(data, "fuzzed")
		if err != nil {
			require.NotEqual(t, errdefs.Internal, errdefs.ClassOf(err), err)
			return
		}
		for _, id := range append(manifest.MemoryLayers(), manifest.Layers...) {
			require.Regexp(t, `^[^./][^/]*$`, id, "it becomes part of a path")
		}
	})
}
