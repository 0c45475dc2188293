package cli

import (
	"testing"

	"github.com/stretchr/testify/assert"
)

func TestWhichPathsAreInASandbox(t *testing.T) {
	for _, local := range []string{"file", "-", "./a:b", "/tmp/a:b", ":a", `C:\data`, "c:/data", "D:data", `\\?\C:\data`, `.\a:b`} {
		assert.Empty(t, sandboxOf(local, "windows"), local)
	}
	for _, system := range []string{"windows", "linux"} {
		assert.Equal(t, "sb-1", sandboxOf("sb-1:/a:b", system))
		assert.Equal(t, "sb-1", sandboxOf("sb-1:", system))
	}
}
