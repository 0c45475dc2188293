package image

import (
	"crypto/sha256"
	"fmt"
	"testing"

	"github.com/stretchr/testify/require"
)

// The hook's text, comments included, is part of the key under which a data directory stores the image.
func TestReleasedPythonHookStays(t *testing.T) {
	require.Equal(t, "4d98d3637c2f7daa3d64edd0132400f582a7cc7076da2f58b457667e9e4a6187", fmt.Sprintf("%x", sha256.Sum256([]byte(pythonHook))),
		"after this change every user downloads and builds the Python image again")
}
