package e2e

import (
	"fmt"
	"strings"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/forkd/forkd/core/base/testenv"
)

func TestMetricsCountCallsAndPauses(t *testing.T) {
	testenv.NotInLab(t)
	series := []string{
		`forkd_call_duration_seconds_count{call="spawn",outcome="ok"}`,
		`forkd_call_duration_seconds_bucket{call="get-sandbox",outcome="not_found",le="+Inf"}`,
		`forkd_branch_pause_seconds_count`,
	}
	read := func() (counts [3]int) {
		_, metrics := shared.request(t, shared.token(), "GET /metrics", nil)
		for i, name := range series {
			if _, rest, found := strings.Cut(metrics, "\n"+name+" "); found {
				_, err := fmt.Sscan(rest, &counts[i])
				require.NoError(t, err)
			}
		}
		return counts
	}
	before := read()
	shared.one(t).branch(t)
	_, err := shared.Sandbox(within(t), "sb-absent")
	require.Error(t, err)
	require.Equal(t, [3]int{before[0] + 1, before[1] + 1, before[2] + 1}, read())
}
