package netns

import (
	"slices"
	"testing"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/forkd/forkd/core/errdefs"
	"github.com/forkd/forkd/plugins/network/internal/firewall"
)

func TestStockKeepsABatchForAWhileAndNoMoreThanItHasAddresses(t *testing.T) {
	requireOwnHost(t)
	uplinks, err := openUplinks("test", "10.9.9.0/28")
	require.NoError(t, err)
	s := newStock(&firewall.Host{}, uplinks, time.Hour)
	defer s.close()
	takeAll := func() (slots []*slot) {
		for range 15 {
			taken, err := s.take()
			require.NoError(t, err)
			slots = append(slots, taken)
		}
		_, err := s.take()
		require.ErrorIs(t, err, errdefs.Unavailable)
		for _, taken := range slots {
			s.giveBack(taken)
		}
		return slots
	}
	first := takeAll()
	reused := 0
	for _, again := range takeAll() {
		if slices.Contains(first, again) {
			reused++
		}
	}
	require.GreaterOrEqual(t, reused, len(first)-stockSize)

	s.mu.Lock()
	s.linger = 0
	s.mu.Unlock()
	s.trim()
	s.mu.Lock()
	defer s.mu.Unlock()
	require.LessOrEqual(t, len(s.ready), stockSize)
}
