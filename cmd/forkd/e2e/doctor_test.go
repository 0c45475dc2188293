package e2e

import (
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/forkd/forkd/core/base/testenv"
)

func TestTheSmokeTestProvesAHost(t *testing.T) {
	testenv.SlowInLab(t)
	w := newInternet(t)
	for backend, verdict := range map[string]string{"netns": "ok", "none": "warn"} {
		d := w.daemon(t, "FORKD_NETWORK="+backend)
		var result outcome
		w.onHost(t, func() error { result = d.forkd("doctor", "--smoke"); return nil })
		require.Zero(t, result.status, result.stdout+result.stderr)
		require.Regexp(t, `\nok +spawn .*\nok +fork .*\nok +pause .*\n`+verdict+` +fetch `, result.stdout)
		require.Empty(t, d.vmms())
	}
}
