package guest

import (
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"

	"github.com/forkd/forkd/core/errdefs"
)

func TestMergeEnvOverridesInAFixedOrder(t *testing.T) {
	base := []string{"PATH=/bin", "PATHS=a=b", "HOME=/root", "PATH=/again"}
	merged := MergeEnv(base, map[string]string{"Z": "x=y", "PATH": "", "A": "1"})
	assert.Equal(t, []string{"PATHS=a=b", "HOME=/root", "A=1", "PATH=", "Z=x=y"}, merged)
	assert.Equal(t, []string{"PATH=/bin", "PATHS=a=b", "HOME=/root", "PATH=/again"}, base)
}

func TestCheckEnvRefusesWhatLinuxWould(t *testing.T) {
	longest := strings.Repeat("x", maxArgument-len("A="))
	assert.NoError(t, CheckEnv(map[string]string{"A": longest, "odd name": "a=b\n"}))
	for name, value := range map[string]string{"": "x", "A=B": "x", "A\x00": "x", "B": "x\x00", "C": longest + "x"} {
		assert.ErrorIs(t, CheckEnv(map[string]string{name: value}), errdefs.Invalid, "%q", name)
	}
}
