package bench

import (
	"testing"

	"github.com/stretchr/testify/require"
)

func TestASeriesHasAP99OnlyFromAHundredSamples(t *testing.T) {
	s := &Series{}
	for sample := 200; sample > 101; sample-- {
		s.add(float64(sample))
	}
	require.Equal(t, 151.0, s.Median)
	require.Nil(t, s.P99)
	s.add(101)
	require.Equal(t, []float64{150.5, 199}, []float64{s.Median, *s.P99})
}

func TestATargetIsJudgedInItsOwnDirection(t *testing.T) {
	p := newReport()
	p.atMost("slow", 1.2, 1.15)
	p.atLeast("quick", 120, 100)
	require.Regexp(t, `slow +1.20 +at most 1.15 +NO\nquick +120 +at least 100 +yes`, p.Table())
}

func TestTurnsRotate(t *testing.T) {
	var order string
	trial := func(name string) func() error { return func() error { order += name; return nil } }
	require.NoError(t, alternate(t.Context(), 3, trial("a"), trial("b"), trial("c")))
	require.Equal(t, "abcbcacab", order)
}
