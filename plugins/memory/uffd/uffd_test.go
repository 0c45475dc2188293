package uffd

import (
	"testing"

	"github.com/forkd/forkd/core/plugin/conformance"
	"github.com/forkd/forkd/core/plugin/memory"
)

func TestMain(m *testing.M) { conformance.Main(m, func() { memory.Kind.ServeDetached(New) }) }

func TestConformance(t *testing.T) { conformance.Memory(t, conformance.Self(t)) }
