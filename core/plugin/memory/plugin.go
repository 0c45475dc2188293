// Package memory is the contract of memory plugins. The rules of each call are in memory.proto.
package memory

import "github.com/forkd/forkd/core/plugin"

// Kind is this contract. A backend's main calls Kind.Serve with a constructor
// of a type that embeds UnimplementedMemoryServer.
var Kind = plugin.Kind[MemoryServer, MemoryClient]{
	Name:          "memory",
	Register:      RegisterMemoryServer,
	NewClient:     NewMemoryClient,
	Unimplemented: UnimplementedMemoryServer{},
}
