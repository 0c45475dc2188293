package renewal

import (
	"encoding/binary"
	"encoding/hex"
	"errors"
	"fmt"
	"net/netip"
	"os"
	"slices"
	"strconv"
	"strings"
	"sync"

	"github.com/vishvananda/netlink"
	"golang.org/x/sys/unix"
)

// Connections are the TCP connections through the guest's network interface. None outlives its VM, and
// a program that only reads one would never learn of that.
type Connections struct {
	nic  string
	list func() []int
	// received is the interface's count of packets. While that stands still, no connection is made.
	received int

	mu        sync.Mutex
	lastCount string
}

// WatchConnections returns nil for a machine without the interface. list returns the processes to look at.
func WatchConnections(nic string, list func() []int) *Connections {
	received, err := unix.Open("/sys/class/net/"+nic+"/statistics/rx_packets", unix.O_RDONLY|unix.O_CLOEXEC, 0)
	if err != nil {
		return nil
	}
	return &Connections{nic: nic, list: list, received: received, lastCount: "0\n"}
}

type connection struct{ local, remote netip.AddrPort }

// Reset gives each the reset that its peer would send. It must come before the guest's new link is opened.
func (c *Connections) Reset() (failures error) {
	if c == nil {
		return nil
	}
	c.mu.Lock()
	defer c.mu.Unlock()
	var text [24]byte
	n, err := unix.Pread(c.received, text[:], 0)
	if err != nil || string(text[:n]) == c.lastCount {
		return err
	}
	c.lastCount = string(text[:n])
	pids := c.list()
	open, err := c.find(pids)
	for _, pid := range pids {
		if len(open) == 0 {
			break
		}
		dir := fmt.Sprintf("/proc/%d/fd/", pid)
		entries, _ := os.ReadDir(dir)
		for _, entry := range entries {
			socket, _ := os.Readlink(dir + entry.Name())
			if found, ok := open[socket]; ok {
				delete(open, socket)
				fd, _ := strconv.Atoi(entry.Name())
				failures = errors.Join(failures, found.reset(pid, fd))
			}
		}
	}
	return errors.Join(err, failures)
}

// find looks in the network namespace of each process, and so in containers too. The keys are as /proc/PID/fd names a socket.
func (c *Connections) find(pids []int) (map[string]connection, error) {
	nic, err := netlink.LinkByName(c.nic)
	if err != nil {
		return nil, err
	}
	// An address is the guest's if the route to it is local, or through a bridge of its own. A sandbox that is offline has no route out.
	inside := map[netip.Addr]bool{}
	isInside := func(address netip.Addr) bool {
		if _, known := inside[address]; !known {
			routes, err := netlink.RouteGet(address.AsSlice())
			inside[address] = err == nil && len(routes) > 0 && routes[0].LinkIndex != nic.Attrs().Index
		}
		return inside[address]
	}
	open, seen := map[string]connection{}, map[string]bool{}
	for _, pid := range pids {
		namespace, err := os.Readlink(fmt.Sprintf("/proc/%d/ns/net", pid))
		if err != nil || seen[namespace] {
			continue
		}
		seen[namespace] = true
		for _, table := range []string{"tcp", "tcp6"} {
			text, _ := os.ReadFile(fmt.Sprintf("/proc/%d/net/%s", pid, table))
			for socket, found := range parseSockets(string(text)) {
				if !isInside(found.remote.Addr()) && isInside(found.local.Addr()) {
					open[socket] = found
				}
			}
		}
	}
	return open, nil
}

// parseSockets returns the IPv4 connections of /proc/net/tcp or tcp6 on which data may still be awaited.
func parseSockets(table string) map[string]connection {
	const established, finWait1, finWait2 = "01", "04", "05"
	sockets := map[string]connection{}
	for line := range strings.Lines(table) {
		if fields := strings.Fields(line); len(fields) > 9 && slices.Contains([]string{established, finWait1, finWait2}, fields[3]) {
			if found := (connection{parseEndpoint(fields[1]), parseEndpoint(fields[2])}); found.local.Addr().Is4() && found.remote.Addr().Is4() {
				sockets["socket:["+fields[9]+"]"] = found
			}
		}
	}
	return sockets
}

// parseEndpoint reads an address that is printed as 32-bit words in the CPU's byte order.
func parseEndpoint(text string) netip.AddrPort {
	host, port, _ := strings.Cut(text, ":")
	words, _ := hex.DecodeString(host)
	for word := range slices.Chunk(words, 4) {
		slices.Reverse(word)
	}
	address, _ := netip.AddrFromSlice(words)
	number, _ := strconv.ParseUint(port, 16, 16)
	return netip.AddrPortFrom(address.Unmap(), uint16(number))
}

// reset sends a real segment. The kernel's own ways to end a socket give its reader another error, or drop what it has not read.
func (c connection) reset(pid, fd int) error {
	sequence, err := nextExpected(pid, fd)
	if err != nil {
		return err
	}
	raw, err := unix.Socket(unix.AF_INET, unix.SOCK_RAW|unix.SOCK_CLOEXEC, unix.IPPROTO_RAW)
	if err != nil {
		return err
	}
	defer unix.Close(raw)
	return unix.Sendto(raw, c.resetPacket(sequence), 0, &unix.SockaddrInet4{Addr: c.local.Addr().As4()})
}

// nextExpected returns the only sequence number with which a socket accepts a reset.
func nextExpected(pid, fd int) (uint32, error) {
	const receiveQueue = 1
	process, err := unix.PidfdOpen(pid, 0)
	if err != nil {
		return 0, err
	}
	defer unix.Close(process)
	socket, err := unix.PidfdGetfd(process, fd, 0)
	if err != nil {
		return 0, err
	}
	defer unix.Close(socket)
	set := func(option, value int) error { return unix.SetsockoptInt(socket, unix.IPPROTO_TCP, option, value) }
	err = errors.Join(set(unix.TCP_REPAIR, unix.TCP_REPAIR_ON), set(unix.TCP_REPAIR_QUEUE, receiveQueue))
	sequence, readErr := unix.GetsockoptInt(socket, unix.IPPROTO_TCP, unix.TCP_QUEUE_SEQ)
	return uint32(sequence), errors.Join(err, readErr, set(unix.TCP_REPAIR, unix.TCP_REPAIR_OFF_NO_WP))
}

// resetPacket leaves the IP header's length and checksum to the kernel.
func (c connection) resetPacket(sequence uint32) []byte {
	const headerSize, resetFlag = 20, 0x04
	addresses := slices.Concat(c.remote.Addr().AsSlice(), c.local.Addr().AsSlice())
	segment := make([]byte, headerSize)
	binary.BigEndian.PutUint16(segment, c.remote.Port())
	binary.BigEndian.PutUint16(segment[2:], c.local.Port())
	binary.BigEndian.PutUint32(segment[4:], sequence)
	segment[12], segment[13] = headerSize/4<<4, resetFlag
	sum := uint32(unix.IPPROTO_TCP + headerSize)
	for word := range slices.Chunk(slices.Concat(addresses, segment), 2) {
		sum += uint32(binary.BigEndian.Uint16(word))
		sum = sum&0xffff + sum>>16
	}
	binary.BigEndian.PutUint16(segment[16:], ^uint16(sum))
	return slices.Concat([]byte{0: 0x45, 8: 64, 9: unix.IPPROTO_TCP, 11: 0}, addresses, segment)
}
