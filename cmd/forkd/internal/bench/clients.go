package bench

import (
	"bytes"
	"context"
	_ "embed" // for the script
	"encoding/json"
	"fmt"
	"net"
	"os"
	"os/exec"
	"slices"
	"time"
)

//go:embed clients.py
var clientsScript string

// inPython is a case that times calls from Python to one child. It is left out unless the modules are there.
func inPython(name, modules string, measure func(r *rig, ctx context.Context, child string) error) namedCase {
	return namedCase{name, func(r *rig, ctx context.Context) error {
		if exec.CommandContext(ctx, r.Python, "-c", "import "+modules).Run() != nil {
			r.report.note("The case %s was left out: %s cannot import %s (--python).", name, r.Python, modules)
			return nil //nolint:nilerr // the note says so
		}
		child, err := r.warmChildren(ctx, 1)
		if err != nil {
			return err
		}
		return measure(r, ctx, child[0].ID)
	}}
}

func (r *rig) measureEval(ctx context.Context, child string) error {
	p := &r.report
	web, channel, eval := p.timing("bare HTTP round trip"), p.timing("bare round trip to the guest"), p.timing("warm eval from Python")
	err := r.withBareChannel(ctx, func(conn net.Conn) error {
		return alternate(ctx, r.fewSamples(), func() error { return r.timeInPython(ctx, "eval", child, eval, web) }, func() error {
			for i := range warmUp + timedCalls {
				began := time.Now()
				if err := echo(conn); err != nil {
					return err
				} else if i >= warmUp {
					channel.add(milliseconds(time.Since(began)))
				}
			}
			return nil
		})
	})
	if err == nil {
		p.atMost("warm eval / both bare round trips", eval.Median/(web.Median+channel.Median), 3)
	}
	return err
}

func (r *rig) measureE2B(ctx context.Context, child string) error {
	theirs, ours := r.report.timing("login shell through E2B's SDK"), r.report.timing("login shell through forkd's client")
	err := r.timeInPython(ctx, "e2b", child, theirs, ours)
	if err == nil {
		r.report.atMost("command through E2B's SDK / forkd's client", theirs.Median/ours.Median, 1.25)
	}
	return err
}

// timeInPython has a case's two calls alternate in clients.py.
func (r *rig) timeInPython(ctx context.Context, name, id string, first, second *Series) error {
	var said bytes.Buffer
	cmd := exec.CommandContext(ctx, r.Python, "-c", clientsScript, name, id, fmt.Sprint(warmUp+timedCalls))
	cmd.Env, cmd.Stderr = slices.Concat(os.Environ(), r.E2BEnv(), []string{"E2B_DEBUG=", "FORKD_URL=" + r.URL(), "FORKD_TOKEN=" + r.token}), &said
	var trials [warmUp + timedCalls][2]float64
	output, err := cmd.Output()
	if err == nil {
		err = json.Unmarshal(output, &trials)
	}
	if err != nil {
		return fmt.Errorf("%s: %w: %s", r.Python, err, &said)
	}
	for _, trial := range trials[warmUp:] {
		first.add(trial[0])
		second.add(trial[1])
	}
	return nil
}
