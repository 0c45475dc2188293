package none

import (
	"testing"

	"github.com/forkd/forkd/core/plugin/conformance"
	"github.com/forkd/forkd/core/plugin/network"
)

func TestMain(m *testing.M) { conformance.Main(m, func() { network.Kind.Serve(New) }) }

func TestConformance(t *testing.T) { conformance.Network(t, conformance.Self(t)) }
