package vm

import (
	"sync"
	"testing"
	"testing/synctest"
	"time"

	"github.com/stretchr/testify/assert"
)

func TestAConvoyLeavesTogetherAndWaitsLittleForAStraggler(t *testing.T) {
	const ms = time.Millisecond
	for name, c := range map[string]struct{ steps, left []time.Duration }{
		"alone":       {[]time.Duration{3 * ms}, []time.Duration{3 * ms}},
		"together":    {[]time.Duration{ms, 2 * ms, 9 * ms}, []time.Duration{9 * ms, 9 * ms, 9 * ms}},
		"a straggler": {[]time.Duration{ms, 2 * ms, time.Hour}, []time.Duration{ms + convoyPatience, ms + convoyPatience, time.Hour}},
	} {
		synctest.Test(t, func(t *testing.T) {
			var shared convoy
			var all sync.WaitGroup
			began, left := time.Now(), make([]time.Duration, len(c.steps))
			for i, step := range c.steps {
				all.Go(func() {
					shared.pass(func() { time.Sleep(step) })
					left[i] = time.Since(began)
				})
			}
			time.Sleep(time.Second)
			shared.pass(func() {})
			assert.Equal(t, time.Second, time.Since(began), "%s: a later one waits for nobody", name)
			all.Wait()
			assert.Equal(t, c.left, left, name)
		})
	}
}
