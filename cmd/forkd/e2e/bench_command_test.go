package e2e

import (
	"encoding/xml"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/forkd/forkd/cmd/forkd/internal/bench"
	"github.com/forkd/forkd/core/base/fsutil"
	"github.com/forkd/forkd/core/base/testenv"
)

func TestBenchCommand(t *testing.T) {
	testenv.Slow(t)
	d, output := newDir(t), filepath.Join(t.TempDir(), "results")
	require.Contains(t, d.forkd("bench", "--only", "spwan").stderr, `no case "spwan"`)
	require.Contains(t, d.forkd("bench", "--output", "/absent/results").stderr, "--output")

	args, wanted := []string{"bench", "--output", output, "--samples=1", "--children=2", "--depth=2", "--pause-mib=512"}, "spawn from the pool / floor"
	if testenv.InLab() {
		args, wanted = append(args, "--only=batch"), "spawn of 2 / floor"
	} else if !isSoak() {
		// Most of the time would go to these, which watch idle children and branch twenty times over.
		quick := slices.DeleteFunc(bench.Names(), func(name string) bool { return name == "footprint" || name == "pause" })
		args = append(args, "--only="+strings.Join(quick, ","))
	}
	table := d.ok(t, args...)
	var report bench.Report
	require.NoError(t, fsutil.ReadJSON(output+".json", &report))
	require.Equal(t, testenv.Hypervisor(), report.Hypervisor)
	require.Contains(t, table, wanted)
	require.Contains(t, table, report.Host.CPU)
	chart, err := os.ReadFile(output + ".svg")
	require.NoError(t, err)
	var drawn struct {
		Texts []string `xml:"text"`
	}
	require.NoError(t, xml.Unmarshal(chart, &drawn))
	for _, target := range report.Targets {
		require.Contains(t, drawn.Texts, target.Name)
	}
	for _, series := range report.Series {
		require.NotEmpty(t, series.Samples, series.Name)
		require.Positive(t, series.Median, series.Name)
	}
	require.NoDirExists(t, d.dir+"/bench")
}
