package textdiff

import (
	"testing"

	"github.com/stretchr/testify/require"
)

func FuzzMerge(f *testing.F) {
	f.Add("a\nb\nb\nc\n", "a\nb\nc", "b\na\nb\nb\nc\n")
	f.Fuzz(func(t *testing.T, base, ours, theirs string) {
		alone, _ := Merge(base, base, theirs)
		require.Equal(t, theirs, alone)
		require.Equal(t, base == theirs, Unified(base, theirs) == "")
		merged, _ := Merge(base, ours, theirs)
		swapped, _ := Merge(base, theirs, ours)
		require.Equal(t, merged, swapped)
	})
}
