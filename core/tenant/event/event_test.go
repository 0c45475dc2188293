package event

import (
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/forkd/forkd/core/tenant"
)

func TestAReaderThatFallsBehindLosesOnlyItsOwnEvents(t *testing.T) {
	var bus Bus
	slow, _ := bus.Subscribe(tenant.Admin)
	fast, _ := bus.Subscribe(tenant.Admin)
	for i := range Backlog + 10 {
		bus.Publish(Created, i)
		require.Equal(t, Event{Created, i}, <-fast)
	}
	received := 0
	for event := range slow {
		require.Equal(t, received, event.Subject)
		received++
	}
	require.Equal(t, Backlog, received)
}
