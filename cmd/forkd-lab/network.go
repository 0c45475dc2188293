package main

import (
	"fmt"
	"net/netip"
	"strings"
)

var labNetwork = netip.MustParsePrefix("192.0.2.0/24")

// networkArgs gives QEMU a network that leads only to the ports of --reach.
func networkArgs(routes []string) ([]string, error) {
	if len(routes) == 0 {
		return nil, nil
	}
	options := []string{"user,id=net,restrict=on,ipv6=off,dns=192.0.2.253,host=192.0.2.254,net=" + labNetwork.String()}
	for _, route := range routes {
		near, far, _ := strings.Cut(route, "=")
		inLab, _ := netip.ParseAddrPort(near)
		onHost, _ := netip.ParseAddrPort(far)
		if !labNetwork.Contains(inLab.Addr()) || !onHost.Addr().IsLoopback() {
			return nil, fmt.Errorf("--reach %q is not like 192.0.2.1:443=127.0.0.1:6443", route)
		}
		// Without a command, QEMU would make one connection for the machine's whole life.
		options = append(options, fmt.Sprintf("guestfwd=tcp:%s-cmd:busybox nc %s %d", inLab, onHost.Addr(), onHost.Port()))
	}
	return []string{"-netdev", strings.Join(options, ","), "-device", "virtio-net-pci,netdev=net,romfile="}, nil
}
