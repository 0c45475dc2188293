package config

import (
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/forkd/forkd/core/errdefs"
)

func TestResolvers(t *testing.T) {
	isolate(t)
	require.Equal(t, "192.0.2.53,[::1]:5353", mustLoad(t, save(t, "a.yaml", "dns: [192.0.2.53, '[::1]:5353']\n"), nil).DNS)
	for given, wanted := range map[string]string{"192.0.2.53, 192.0.2.54": "192.0.2.53,192.0.2.54", "none": "none"} {
		t.Setenv("FORKD_DNS", given)
		require.Equal(t, wanted, mustLoad(t, "", nil).DNS)
	}
	for _, wrong := range []string{"resolver.test", "192.0.2.53:0", "192.0.2.0/24"} {
		t.Setenv("FORKD_DNS", "192.0.2.53,"+wrong)
		_, err := Load("", nil)
		require.ErrorIs(t, err, errdefs.Invalid)
		require.ErrorContains(t, err, wrong)
	}
}
