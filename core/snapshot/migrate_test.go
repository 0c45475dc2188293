package snapshot

import (
	"bytes"
	"strings"
	"testing"

	"github.com/stretchr/testify/require"
)

func firstReleaseManifest(t *testing.T, inputs string) *Manifest {
	text := bytes.Replace(goldenManifest(t), []byte("{"), []byte(`{"inputs": "`+inputs+`",`), 1)
	manifest, err := parseManifest(text, "golden")
	require.NoError(t, err)
	return manifest
}

func TestShippedTemplatesOfTheFirstReleaseGetTheirRecipes(t *testing.T) {
	for inputs, name := range firstReleaseBuilds {
		m := firstReleaseManifest(t, inputs)
		require.True(t, m.Remakeable && m.DiskSynced && m.Recipe.Complete, name)
		require.Equal(t, m.Defaults, m.Recipe.Stages[0].Defaults)
		require.Equal(t, name == "python-data" || name == "code-interpreter-v1", strings.Contains(m.Recipe.Stages[0].Warm, "import pandas"), name)
	}
}

func TestNoRecipeIsMadeUpForOtherSnapshotsOfTheFirstRelease(t *testing.T) {
	built, branch := firstReleaseManifest(t, "a user's own"), firstReleaseManifest(t, "")
	require.Equal(t, []bool{true, false, false}, []bool{built.DiskSynced, built.Remakeable, built.Recipe.Complete})
	require.Equal(t, []bool{false, false, false}, []bool{branch.DiskSynced, branch.Remakeable, branch.Recipe.Complete})
}
