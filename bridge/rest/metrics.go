package rest

import (
	"bytes"
	"context"
	"runtime"

	"github.com/prometheus/client_golang/prometheus"
	"github.com/prometheus/common/expfmt"

	"github.com/forkd/forkd/core/base/version"
	"github.com/forkd/forkd/core/engine"
	"github.com/forkd/forkd/core/sandbox"
	"github.com/forkd/forkd/core/tenant"
)

type metrics struct{ registry *prometheus.Registry }

func newMetrics(e *engine.Engine, latency latency) metrics {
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
	return metrics{registry}
}

type metricsReply struct {
	ContentType string `header:"Content-Type"`
	Body        []byte
}

func (m metrics) serve(context.Context, *none) (*metricsReply, error) {
	families, err := m.registry.Gather()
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
