package user

import (
	"encoding/binary"
	"errors"
	"fmt"
	"os"

	"golang.org/x/sys/unix"

	"github.com/forkd/forkd/core/base/host"
	"github.com/forkd/forkd/core/plugin/network"
)

// tapBuffer is asked for, and capped by net.core.rmem_max.
const tapBuffer = 4 << 20

// openTap returns a packet socket on the kernel's side of a VMM's tap. The
// namespace has no address and no other device, so its kernel ignores the frames.
func openTap(tap network.OwnTap) (wire, error) {
	namespace, err := host.OpenNetworkNamespace(tap.Pid, tap.Namespace)
	if err != nil {
		return nil, err
	}
	defer namespace.Close()
	socket, err := packetSocketIn(namespace)
	if err != nil {
		return nil, fmt.Errorf("entering the VMM's network namespace: %w", err)
	}
	if err := attach(socket, tap.Name); err != nil {
		unix.Close(socket)
		return nil, fmt.Errorf("attaching to the VMM's %s: %w", tap.Name, err)
	}
	return os.NewFile(uintptr(socket), tap.Name), nil
}

// attach also brings the device up. A socket's ioctls act in the socket's namespace.
func attach(socket int, name string) error {
	request, err := unix.NewIfreq(name)
	if err != nil {
		return err
	}
	if err := unix.IoctlIfreq(socket, unix.SIOCGIFINDEX, request); err != nil {
		return err
	}
	everything := binary.NativeEndian.Uint16(binary.BigEndian.AppendUint16(nil, unix.ETH_P_ALL))
	device := &unix.SockaddrLinklayer{Ifindex: int(request.Uint32()), Protocol: everything}
	request.SetUint16(unix.IFF_UP | unix.IFF_NOARP)
	return errors.Join(
		unix.IoctlIfreq(socket, unix.SIOCSIFFLAGS, request),
		unix.SetsockoptInt(socket, unix.SOL_SOCKET, unix.SO_RCVBUF, tapBuffer),
		unix.Bind(socket, device),
	)
}
