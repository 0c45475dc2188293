package e2e

import (
	"fmt"
	"path/filepath"
	"regexp"
	"sync"

	"github.com/forkd/forkd/core/base/fsutil"
	"github.com/forkd/forkd/core/base/testenv"
)

var (
	chosenBackends = regexp.MustCompile(`msg=listening .* hypervisor=(\w+) isolation=(\w+) memory=(\w+) storage=(\w+) network=(\w+)`)
	reported       sync.Map
)

// reportBackends prints what a daemon that has just started a sandbox runs on. .ci/summary collects these lines.
func (d *daemon) reportBackends() {
	starts := chosenBackends.FindAllStringSubmatch(d.log(), -1)
	if len(starts) == 0 {
		return
	}
	chosen := starts[len(starts)-1]
	if chosen[1] != testenv.Hypervisor() {
		return // a stand-in that injects faults
	}
	accelerator := map[string]string{"kvm": "KVM", "emulated": "TCG"}[chosen[2]]
	if testenv.InLab() {
		accelerator += " in the emulated lab"
	}
	line := fmt.Sprintf("RAN ON %s %s (%s)|%s|%s|%s", chosen[1], hypervisorVersion(), accelerator, chosen[3], chosen[4], chosen[5])
	if _, seen := reported.LoadOrStore(line, nil); !seen {
		fmt.Println(line)
	}
}

// hypervisorVersion is that of the VMM which made the parent.
var hypervisorVersion = sync.OnceValue(func() string {
	var manifest struct{ Hypervisor struct{ Version string } }
	paths, _ := filepath.Glob(prepared + "/snapshots/*/manifest.json")
	if err := fsutil.ReadJSON(paths[0], &manifest); err != nil {
		panic(err)
	}
	return manifest.Hypervisor.Version
})
