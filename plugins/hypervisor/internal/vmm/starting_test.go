package vmm

import (
	"os"
	"os/exec"
	"syscall"
	"testing"

	"github.com/stretchr/testify/require"
)

func TestAVMMThatWasNeverRecordedIsFoundByItsLog(t *testing.T) {
	v := &VMM{record: record{Dir: t.TempDir()}}
	log, err := os.Create(v.Path(logName))
	require.NoError(t, err)
	defer log.Close()
	start := func(leads bool) int {
		cmd := exec.Command("sleep", "100")
		cmd.Stdout, cmd.SysProcAttr = log, &syscall.SysProcAttr{Setsid: leads}
		require.NoError(t, cmd.Start())
		t.Cleanup(func() { _, _ = cmd.Process.Kill(), cmd.Wait() })
		return cmd.Process.Pid
	}
	start(false)
	v.findUnrecorded()
	require.Zero(t, v.Pid())
	pid := start(true)
	v.findUnrecorded()
	require.Equal(t, pid, v.Pid())
}
