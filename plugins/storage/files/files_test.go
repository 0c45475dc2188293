package files

import (
	"testing"

	"github.com/forkd/forkd/core/plugin/conformance"
	"github.com/forkd/forkd/core/plugin/storage"
)

func TestMain(m *testing.M) { conformance.Main(m, func() { storage.Kind.Serve(New) }) }

func TestConformance(t *testing.T) { conformance.Storage(t, conformance.Self(t)) }
