package mmap

import (
	"testing"

	"github.com/forkd/forkd/core/plugin/conformance"
	"github.com/forkd/forkd/core/plugin/memory"
)

func TestMain(m *testing.M) { conformance.Main(m, func() { memory.Kind.Serve(New) }) }

func TestConformance(t *testing.T) { conformance.Memory(t, conformance.Self(t)) }
