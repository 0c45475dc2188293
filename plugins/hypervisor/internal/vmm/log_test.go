package vmm

import (
	"os"
	"path/filepath"
	"strings"
	"testing"

	"github.com/stretchr/testify/require"
)

func TestACrashIsReportedFromItsFirstLine(t *testing.T) {
	for _, first := range []string{
		"BUG: kernel NULL pointer dereference, address: 0000000000000000",
		"general protection fault, maybe for address 0x1: 0000 [#1] PREEMPT SMP",
		"int3: 0000 [#1] PREEMPT SMP",
	} {
		path := filepath.Join(t.TempDir(), "vmm.log")
		log := "[ 1.0] earlier\n[ 2.0] " + first + "\n" + strings.Repeat("[ 2.1]  a frame of the stack\n", 200) + "[ 2.2] Kernel panic - not syncing\n"
		require.NoError(t, os.WriteFile(path, []byte(log), 0o600))
		tail, _ := logTail(path)
		require.True(t, strings.HasPrefix(tail, first), tail)
	}
}
