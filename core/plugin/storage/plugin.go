// Package storage is the contract of storage plugins. The rules of each call are in storage.proto.
package storage

import "github.com/forkd/forkd/core/plugin"

// Kind is this contract. A backend's main calls Kind.Serve with a constructor
// of a type that embeds UnimplementedStorageServer.
var Kind = plugin.Kind[StorageServer, StorageClient]{
	Name:          "storage",
	Register:      RegisterStorageServer,
	NewClient:     NewStorageClient,
	Unimplemented: UnimplementedStorageServer{},
}
