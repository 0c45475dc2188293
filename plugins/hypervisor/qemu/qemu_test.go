package qemu

import (
	"os"
	"testing"

	"github.com/forkd/forkd/core/base/testenv"
	"github.com/forkd/forkd/core/plugin/conformance"
	"github.com/forkd/forkd/core/plugin/hypervisor"
)

func TestMain(m *testing.M) { conformance.Main(m, func() { hypervisor.Kind.Serve(New) }) }

func TestConformance(t *testing.T) {
	testenv.RequireHypervisor(t, "qemu")
	spec := conformance.Self(t)
	spec.Settings = map[string]string{"path": os.Getenv("FORKD_QEMU")}
	conformance.Hypervisor(t, spec, conformance.Guest{Assets: testenv.Assets(), Agent: testenv.Program("forkd-agent")})
}
