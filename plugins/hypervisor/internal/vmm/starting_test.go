package vmm

import (
	"os"
	"os/exec"
	"path/filepath"
	"syscall"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/forkd/forkd/core/plugin/hypervisor"
)

func TestAVMMThatWasNeverRecordedIsFoundByItsLog(t *testing.T) {
	v := &VMM{record: record{Dir: t.TempDir()}}
	log, err := os.Create(v.Path(hypervisor.LogName))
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

func TestARecordIsItsLastWholeLine(t *testing.T) {
	path := filepath.Join(t.TempDir(), "record")
	// As the last release wrote it, and then a line that a full disk has cut short.
	require.NoError(t, os.WriteFile(path, []byte(`{"dir":"/old","memory_bytes":0}`+"\n"+`{"dir":"/cut`), 0o600))
	reopen := func() *VMM {
		v := &VMM{recordPath: path}
		require.True(t, v.load())
		return v
	}
	v := reopen()
	require.Equal(t, "/old", v.Dir)
	require.NoError(t, v.startOnce(func() error {
		require.Error(t, reopen().checkStarted(), "a plugin that died here must not start it again")
		v.MemoryBytes = 1
		return nil
	}))
	require.Equal(t, record{Dir: "/old", MemoryBytes: 1}, reopen().record)
}
