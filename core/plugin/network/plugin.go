// Package network is the contract of network plugins. The rules of each call are in network.proto.
package network

import "github.com/forkd/forkd/core/plugin"

// Kind is this contract. A backend's main calls Kind.Serve with a constructor
// of a type that embeds UnimplementedNetworkServer.
var Kind = plugin.Kind[NetworkServer, NetworkClient]{
	Name:          "network",
	Register:      RegisterNetworkServer,
	NewClient:     NewNetworkClient,
	Unimplemented: UnimplementedNetworkServer{},
}

// Every link has these addresses. A restored guest remembers its gateway's MAC, so no backend may choose another.
const (
	Subnet       = "10.42.0.0/24"
	GuestAddress = "10.42.0.2"
	GuestMAC     = "06:00:00:00:00:02"
	// GatewayAddress is also the guest's resolver.
	GatewayAddress = "10.42.0.1"
	GatewayMAC     = "06:00:00:00:00:01"
)

// OwnTap describes, as JSON at a link's endpoint, a tap that a VMM has made in a network namespace of its own.
type OwnTap struct {
	Pid int `json:"pid"`
	// Namespace is the inode of /proc/PID/ns/net, which tells the VMM from a later process with its pid.
	Namespace uint64 `json:"namespace"`
	Name      string `json:"name"`
}
