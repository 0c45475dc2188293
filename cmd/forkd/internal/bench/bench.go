// Package bench is `forkd bench`. It runs a daemon of its own, and has forkd alternate with its baselines.
package bench

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"strings"

	"github.com/forkd/forkd/cmd/forkd/internal/local"
	"github.com/forkd/forkd/core/config"
)

// Options say what to measure.
type Options struct {
	Config config.Config
	// ConfigFile is passed on to the daemon.
	ConfigFile string
	// Only names cases. Without any, all run.
	Only     []string
	Samples  int
	Children []int
	Depth    int
	PauseMiB []int64
	Python   string
	Progress func(line string)
}

type namedCase struct {
	name    string
	measure func(*rig, context.Context) error
}

var cases = []namedCase{
	{"cpu", (*rig).measureHostCPU}, {"spawn", (*rig).measureSpawn}, {"fork", (*rig).measureFork}, {"depth", (*rig).measureDepth},
	{"pause", (*rig).measurePauses}, inPython("eval", "forkd", (*rig).measureEval), inPython("e2b", "forkd, e2b", (*rig).measureE2B), {"stream", (*rig).measureStreams},
	{"footprint", (*rig).measureFootprint}, {"explore", (*rig).measureExploring}, {"batch", (*rig).measureBatches},
}

// Names lists the cases.
func Names() (names []string) {
	for _, c := range cases {
		names = append(names, c.name)
	}
	return names
}

// Check names the flag that is wrong.
func (o Options) Check() error {
	for _, name := range o.Only {
		if !slices.Contains(Names(), name) {
			return fmt.Errorf("--only: there is no case %.40q, only %s", name, strings.Join(Names(), ", "))
		}
	}
	if o.Samples < 1 || o.Depth < 1 || len(o.Children) == 0 || slices.Min(o.Children) < 1 {
		return errors.New("--samples, --depth and --children must be at least 1")
	}
	return nil
}

// Run goes on after a case that fails, and then returns both a report and an error.
func Run(ctx context.Context, options Options) (report *Report, err error) {
	if err := local.Download(ctx, options.Config, options.Progress); err != nil {
		return nil, err
	}
	r := &rig{Options: options}
	defer func() { err = errors.Join(err, r.close()) }()
	if err := r.open(ctx); err != nil {
		return nil, err
	}
	for _, c := range cases {
		if ctx.Err() == nil && (len(options.Only) == 0 || slices.Contains(options.Only, c.name)) {
			options.Progress("measuring " + c.name)
			if failure := errors.Join(c.measure(r, ctx), r.killAll(ctx)); failure != nil {
				err = errors.Join(err, fmt.Errorf("%s: %w", c.name, failure))
				r.report.note("The case %s failed: %v", c.name, failure)
			}
		}
	}
	return &r.report, err
}
