package user

import (
	"bufio"
	"bytes"
	"io"
	"os"
	"os/exec"
	"syscall"
	"testing"

	"github.com/stretchr/testify/require"
	"golang.org/x/sys/unix"

	"github.com/forkd/forkd/core/base/host"
	"github.com/forkd/forkd/core/plugin/conformance"
	"github.com/forkd/forkd/core/plugin/network"
)

func TestMain(m *testing.M) { conformance.Main(m, func() { network.Kind.ServeDetached(New) }) }

func TestConformance(t *testing.T) { conformance.Network(t, conformance.Self(t)) }

func TestStreamDropsAFrameThatIsTooLong(t *testing.T) {
	nic := &streamWire{in: bufio.NewReader(bytes.NewReader([]byte("\x00\x00\x00\x05large\x00\x00\x00\x02ok\x00\x00\x00\x02c")))}
	frame := make([]byte, 4)
	for _, wanted := range []string{"", "ok"} {
		size, err := nic.Read(frame)
		require.NoError(t, err)
		require.Equal(t, wanted, string(frame[:size]))
	}
	_, err := nic.Read(frame)
	require.ErrorIs(t, err, io.ErrUnexpectedEOF)
}

// The loopback of a namespace with nothing else stands in for the tap.
func TestWireIntoAUserNamespace(t *testing.T) {
	vmm := exec.Command("sleep", "600")
	vmm.SysProcAttr = &syscall.SysProcAttr{
		Cloneflags:  unix.CLONE_NEWUSER | unix.CLONE_NEWNET,
		UidMappings: []syscall.SysProcIDMap{{HostID: os.Geteuid(), Size: 1}},
	}
	if restricted, _ := os.ReadFile("/proc/sys/kernel/apparmor_restrict_unprivileged_userns"); string(restricted) == "1\n" || vmm.Start() != nil {
		t.Skip("this host does not allow user namespaces")
	}
	defer func() { _, _ = vmm.Process.Kill(), vmm.Wait() }()
	inode, err := host.NetworkNamespaceOf(vmm.Process.Pid)
	require.NoError(t, err)

	_, err = openTap(network.OwnTap{Pid: vmm.Process.Pid, Namespace: inode + 1, Name: "lo"})
	require.ErrorIs(t, err, os.ErrNotExist, "another process with the VMM's pid")
	nic, err := openTap(network.OwnTap{Pid: vmm.Process.Pid, Namespace: inode, Name: "lo"})
	require.NoError(t, err)
	defer nic.Close()
	sent, received := bytes.Repeat([]byte{0x88}, 60), make([]byte, maxFrame)
	_, err = nic.Write(sent)
	require.NoError(t, err)
	size, err := nic.Read(received)
	require.NoError(t, err)
	require.Equal(t, sent, received[:size])
}
