// Package hypervisor is the contract of hypervisor plugins. The rules of each call are in hypervisor.proto.
package hypervisor

import "github.com/forkd/forkd/core/plugin"

// Kind is this contract. A backend's main calls Kind.Serve with a constructor
// of a type that embeds UnimplementedHypervisorServer.
var Kind = plugin.Kind[HypervisorServer, HypervisorClient]{
	Name:          "hypervisor",
	Register:      RegisterHypervisorServer,
	NewClient:     NewHypervisorClient,
	Unimplemented: UnimplementedHypervisorServer{},
}

// LogName is the file in an instance's directory that `forkd logs` shows: the guest's console and the VMM's own messages.
const LogName = "vmm.log"
