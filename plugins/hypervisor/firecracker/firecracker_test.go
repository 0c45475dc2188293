package firecracker

import (
	"os"
	"testing"

	"github.com/forkd/forkd/core/base/testenv"
	"github.com/forkd/forkd/core/plugin/conformance"
	"github.com/forkd/forkd/core/plugin/hypervisor"
)

func TestMain(m *testing.M) { conformance.Main(m, func() { hypervisor.Kind.Serve(New) }) }

func TestConformance(t *testing.T) {
	testenv.RequireHypervisor(t, "firecracker")
	spec := conformance.Self(t)
	spec.Settings = map[string]string{"path": os.Getenv("FORKD_FIRECRACKER")}
	conformance.Hypervisor(t, spec, conformance.Guest{Assets: testenv.Assets(), Agent: testenv.Program("forkd-agent")})
}
