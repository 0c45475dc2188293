package rest

import (
	"bytes"
	"context"
	"net/http"
	"runtime"
	"time"

	"github.com/prometheus/client_golang/prometheus"
	"github.com/prometheus/common/expfmt"

	"github.com/forkd/forkd/bridge/server"
	"github.com/forkd/forkd/core/base/version"
	"github.com/forkd/forkd/core/engine"
	"github.com/forkd/forkd/core/sandbox"
	"github.com/forkd/forkd/core/tenant"
)

func newRegistry(e *engine.Engine, latency latency) *prometheus.Registry {
	registry := prometheus.NewRegistry()
	registry.MustRegister(latency.calls, latency.pauses)
	gauge := func(name, help string, labels prometheus.Labels, read func() int) {
		registry.MustRegister(prometheus.NewGaugeFunc(prometheus.GaugeOpts{Name: name, Help: help, ConstLabels: labels},
			func() float64 { return float64(read()) }))
	}
	gauge("forkd_build_info", "Always 1.", prometheus.Labels{"version": version.Version}, func() int { return 1 })
	gauge("forkd_snapshots_total", "Snapshots that have a tag.", nil, func() int { return len(e.Snapshots.List(tenant.As(context.Background(), tenant.Admin), nil)) })
	gauge("forkd_sandboxes_active", "Sandboxes that are running.", nil, func() int { return e.Local.Count(anyOwner)[sandbox.Running] })
	gauge("forkd_sandboxes_failed", "Sandboxes whose VM has ended by itself.", nil, func() int { return e.Local.Count(anyOwner)[sandbox.Failed] })
	gauge("forkd_sandboxes_paused", "Sandboxes that are on disk.", nil, func() int { return e.Local.Count(anyOwner)[sandbox.Paused] })
	gauge("forkd_pool_ready", "Children that wait in the warm pools.", nil, func() (ready int) {
		for _, pool := range e.Pool.List() {
			ready += pool.Ready
		}
		return ready
	})
	gauge("forkd_branches_in_flight", "Captures that are being written.", nil, func() int { inFlight, _ := e.Local.Capturing(); return inFlight })
	gauge("forkd_branch_concurrency_cap", "How many may be at once; more wait.", nil, func() int { _, limit := e.Local.Capturing(); return limit })
	gauge("forkd_goroutines", "The daemon's goroutines.", nil, runtime.NumGoroutine)
	return registry
}

type metricsReply struct {
	ContentType string `header:"Content-Type"`
	Body        []byte
}

func gather(registry *prometheus.Registry) (*metricsReply, error) {
	families, err := registry.Gather()
	if err != nil {
		return nil, err
	}
	var text bytes.Buffer
	for _, family := range families {
		if _, err := expfmt.MetricFamilyToText(&text, family); err != nil {
			return nil, err
		}
	}
	return &metricsReply{ContentType: "text/plain; version=0.0.4", Body: text.Bytes()}, nil
}

func anyOwner(string) bool { return true }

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
