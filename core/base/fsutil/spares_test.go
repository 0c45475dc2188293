package fsutil

import (
	"os"
	"path/filepath"
	"testing"
	"testing/synctest"
	"time"

	"github.com/stretchr/testify/require"
)

func TestSpares(t *testing.T) {
	for name, end := range map[string]func(s *Spares[string]){
		"expire":      func(*Spares[string]) { time.Sleep(2 * spareLinger) },
		"close":       (*Spares[string]).Close,
		"after crash": func(s *Spares[string]) { _ = NewSpares[string](s.parent, os.RemoveAll).Sweep() },
	} {
		t.Run(name, func(t *testing.T) {
			synctest.Test(t, func(t *testing.T) {
				parent := t.TempDir()
				in := func(name string) string { return filepath.Join(parent, name) }
				s := NewSpares[string](parent, os.RemoveAll)
				defer s.Close()
				for _, key := range []string{"a", "b"} {
					require.NoError(t, os.MkdirAll(in("used/"+key), 0o700))
					require.NoError(t, s.Keep(key, in("used")))
					require.NoDirExists(t, in("used"))
				}
				require.False(t, s.Take("c", in("next")))
				require.True(t, s.Take("a", in("next")))
				require.DirExists(t, in("next/a"))
				require.False(t, s.Take("a", in("other")))

				end(s)
				names, err := Names(parent)
				require.NoError(t, err)
				require.Equal(t, []string{"next"}, names)
				require.False(t, s.Take("b", in("other")))
			})
		})
	}
}
