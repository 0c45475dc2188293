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
