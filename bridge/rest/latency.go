package rest

import (
	"net/http"
	"time"

	"github.com/prometheus/client_golang/prometheus"

	"github.com/forkd/forkd/bridge/server"
)

// latency holds the histograms of /metrics.
type latency struct {
	calls  *prometheus.HistogramVec
	pauses prometheus.Histogram
}

func newLatency() latency {
	// From a warm eval to the build of an image.
	buckets := []float64{.001, .0025, .005, .01, .025, .05, .1, .25, .5, 1, 2.5, 5, 10, 30, 60, 300}
	return latency{
		calls: prometheus.NewHistogramVec(prometheus.HistogramOpts{
			Name: "forkd_call_duration_seconds", Help: "How long calls took to begin their reply, by the operation's id in /openapi.json.", Buckets: buckets,
		}, []string{"call", "outcome"}),
		pauses: prometheus.NewHistogram(prometheus.HistogramOpts{
			Name: "forkd_branch_pause_seconds", Help: "How long branches stopped their source.", Buckets: buckets,
		}),
	}
}

func (l latency) observe(r route, began time.Time, err error) {
	if r.status == http.StatusSwitchingProtocols { // its work begins after its handler
		return
	}
	outcome := "ok"
	if err != nil {
		outcome = string(server.ToAPI(err).Code)
	}
	l.calls.WithLabelValues(r.id, outcome).Observe(time.Since(began).Seconds())
}

// observePause leaves out the branches that stopped nothing.
func (l latency) observePause(micros int64) {
	if micros > 0 {
		l.pauses.Observe((time.Duration(micros) * time.Microsecond).Seconds())
	}
}
