package bench

import (
	"fmt"
	"math"
	"runtime"
	"slices"
	"strconv"
	"strings"
	"text/tabwriter"
	"time"

	"github.com/forkd/forkd/core/base/host"
	"github.com/forkd/forkd/core/base/version"
)

// p99Samples is the fewest from which a 99th percentile means anything.
const p99Samples = 100

// Report is one run's figures, and what they were measured on.
type Report struct {
	Version           string            `json:"version"`
	Host              Host              `json:"host"`
	Hypervisor        string            `json:"hypervisor"`
	HypervisorVersion string            `json:"hypervisor_version"`
	Isolation         string            `json:"isolation"`
	Backends          map[string]string `json:"backends"`
	GuestMiB          int64             `json:"guest_mib"`
	Series            []*Series         `json:"series"`
	Targets           []Target          `json:"targets"`
	Notes             []string          `json:"notes"`
}

// Host is the hardware.
type Host struct {
	CPU       string `json:"cpu"`
	Cores     int    `json:"cores"`
	MemoryMiB int64  `json:"memory_mib"`
	Kernel    string `json:"kernel"`
	// Virtual means that the guests are nested.
	Virtual bool `json:"virtual"`
}

// Series is the samples of one thing.
type Series struct {
	Name   string   `json:"name"`
	Unit   string   `json:"unit"`
	Median float64  `json:"median"`
	P99    *float64 `json:"p99"`
	// CPUPerChildMS is the whole host's CPU time, over all the samples.
	CPUPerChildMS float64   `json:"cpu_ms_per_child,omitempty"`
	Samples       []float64 `json:"samples"`

	busy     time.Duration
	children int
}

// Target is a figure and its bound. Most are ratios of medians.
type Target struct {
	Name    string  `json:"name"`
	Value   float64 `json:"value"`
	Bound   float64 `json:"bound"`
	AtLeast bool    `json:"at_least"`
	Met     bool    `json:"met"`
}

func newReport() Report {
	return Report{Version: version.Version, Series: []*Series{}, Targets: []Target{}, Notes: []string{}, Host: Host{
		CPU: host.CPUModel(), Cores: runtime.NumCPU(), MemoryMiB: host.TotalMemory() >> 20,
		Kernel: host.KernelRelease(), Virtual: host.IsVirtual(),
	}}
}

func (p *Report) series(name, unit string) *Series {
	p.Series = append(p.Series, &Series{Name: name, Unit: unit})
	return p.Series[len(p.Series)-1]
}

func (p *Report) timing(name string) *Series { return p.series(name, "ms") }

func (p *Report) atMost(name string, value, bound float64) {
	p.Targets = append(p.Targets, Target{Name: name, Value: value, Bound: bound, Met: value <= bound})
}

func (p *Report) atLeast(name string, value, bound float64) {
	p.Targets = append(p.Targets, Target{Name: name, Value: value, Bound: bound, AtLeast: true, Met: value >= bound})
}

func (p *Report) note(format string, args ...any) {
	p.Notes = append(p.Notes, fmt.Sprintf(format, args...))
}

func (s *Series) add(sample float64) {
	s.Samples = append(s.Samples, sample)
	sorted, count := slices.Sorted(slices.Values(s.Samples)), len(s.Samples)
	if s.Median = (sorted[(count-1)/2] + sorted[count/2]) / 2; count >= p99Samples {
		s.P99 = &sorted[(count*99+99)/100-1]
	}
}

// figure has three significant digits, or all of a larger whole number.
func figure(value float64) string {
	decimals := 3
	if value != 0 {
		decimals = min(3, max(0, 2-int(math.Floor(math.Log10(math.Abs(value))))))
	}
	return strconv.FormatFloat(value, 'f', decimals, 64)
}

// heading says what the figures stand for.
func (p *Report) heading() []string {
	lines := []string{
		fmt.Sprintf("forkd %s on %s %s, isolation %s, guests of %d MiB; memory %s, storage %s, network %s", p.Version, p.Hypervisor, p.HypervisorVersion,
			p.Isolation, p.GuestMiB, p.Backends["memory"], p.Backends["storage"], p.Backends["network"]),
		fmt.Sprintf("%s; cores: %d; %d MiB; Linux %s", p.Host.CPU, p.Host.Cores, p.Host.MemoryMiB, p.Host.Kernel),
	}
	if p.Isolation != "kvm" {
		return append(lines, "Guests are emulated: no figure stands for bare metal.")
	} else if p.Host.Virtual {
		return append(lines, "This host is itself a guest: no figure stands for bare metal.")
	}
	return lines
}

func (t Target) goal() string {
	if t.AtLeast {
		return fmt.Sprint("at least ", t.Bound)
	}
	return fmt.Sprint("at most ", t.Bound)
}

// Table is the report for a terminal.
func (p *Report) Table() string {
	var text strings.Builder
	table := tabwriter.NewWriter(&text, 0, 0, 2, ' ', 0)
	fmt.Fprint(table, strings.Join(p.heading(), "\n"), "\n\nMEASURE\tMEDIAN\tP99\tCPU/CHILD\tSAMPLES\n")
	for _, s := range p.Series {
		p99, cpu := "-", "-"
		if s.P99 != nil {
			p99 = figure(*s.P99)
		}
		if s.children > 0 {
			cpu = figure(s.CPUPerChildMS) + " ms"
		}
		if len(s.Samples) > 0 {
			fmt.Fprintf(table, "%s\t%s %s\t%s\t%s\t%d\n", s.Name, figure(s.Median), s.Unit, p99, cpu, len(s.Samples))
		}
	}
	fmt.Fprint(table, "\nTARGET\tVALUE\tGOAL\tMET\n")
	for _, t := range p.Targets {
		fmt.Fprintf(table, "%s\t%s\t%s\t%s\n", t.Name, figure(t.Value), t.goal(), map[bool]string{true: "yes", false: "NO"}[t.Met])
	}
	fmt.Fprint(table, "\n", strings.Join(p.Notes, "\n"))
	_ = table.Flush()
	return strings.TrimSpace(text.String())
}
