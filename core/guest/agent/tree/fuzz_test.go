package tree

import (
	"path"
	"strings"
	"testing"

	"github.com/stretchr/testify/require"
)

func FuzzIndex(f *testing.F) {
	stat := strings.Repeat("\x00", 62)
	f.Add([]byte("DIRC\x00\x00\x00\x02\x00\x00\x00\x01" + stat + "a/b\x00\x00\x00\x00\x00\x00\x00"))
	f.Add([]byte("DIRC\x00\x00\x00\x04\x00\x00\x00\x02" + stat + "\x00a/b\x00" + stat + "\x01cde\x00"))
	f.Fuzz(func(t *testing.T, index []byte) {
		tracked := trackedIn("/top", index, 20)
		for name := range tracked {
			require.True(t, tracked[path.Dir(name)], name)
		}
	})
}
