//go:build linux && amd64

package cli

import (
	"encoding/json"
	"errors"
	"os"
	"path/filepath"
	"strings"

	"github.com/spf13/cobra"
	"golang.org/x/sys/unix"

	"github.com/forkd/forkd/cmd/forkd/internal/bench"
	"github.com/forkd/forkd/core/config"
	"github.com/forkd/forkd/plugins/hypervisor/firecracker"
)

func benchCommand() *cobra.Command {
	options := bench.Options{Progress: note}
	var output string
	cmd := addJSONFlag(hostCommand("bench", "Measure forkd on this host, beside a cold boot and the bare VMM", func(cmd *cobra.Command, cfg config.Config) error {
		if err := options.Check(); err != nil {
			return usageError("%w", err)
		}
		firecracker.LimitDescriptors() // for the floor, as in the plugin
		results, chart := output+".json", output+".svg"
		if err := unix.Access(filepath.Dir(results), unix.W_OK); err != nil { // so that a bad path does not cost a run
			return usageError("--output: cannot write to %s: %w", filepath.Dir(results), err)
		}
		options.Config, options.ConfigFile = cfg, cmd.Flag("config").Value.String()
		report, failure := bench.Run(cmd.Context(), options)
		if report == nil {
			return failure
		}
		failure = errors.Join(failure, printValue(cmd, report, report.Table()))
		encoded, err := json.MarshalIndent(report, "", "  ")
		if err := errors.Join(err, os.WriteFile(results, append(encoded, '\n'), 0o644), os.WriteFile(chart, report.Chart(), 0o644)); err != nil {
			return errors.Join(failure, err)
		}
		note("wrote " + results + " and " + chart)
		return failure
	}))
	flags := cmd.Flags()
	flags.StringSliceVar(&options.Only, "only", nil, "run only these: "+strings.Join(bench.Names(), ", "))
	flags.IntVar(&options.Samples, "samples", 15, "rounds of each quick case; slow ones take a fifth, and a p99 needs 100")
	flags.IntSliceVar(&options.Children, "children", []int{30, 100, 300}, "sizes of the batches")
	flags.IntVar(&options.Depth, "depth", 50, "length of the chain")
	flags.Int64SliceVar(&options.PauseMiB, "pause-mib", []int64{512, 4096}, "sizes of the guests whose pauses are measured")
	flags.StringVar(&options.Python, "python", "python3", "a Python that has the package forkd")
	flags.StringVarP(&output, "output", "o", "forkd-bench", "write PREFIX.json and PREFIX.svg")
	return cmd
}
