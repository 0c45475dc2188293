package cluster

import (
	"reflect"
	"testing"

	"github.com/forkd/forkd/core/base/testenv"
	"github.com/forkd/forkd/core/sandbox"
	"github.com/forkd/forkd/core/snapshot"
	"github.com/forkd/forkd/core/snapshot/transfer"
)

// Nodes of two releases read each other's calls during an upgrade, so those count too.
func TestReleasedSharedFieldsStay(t *testing.T) {
	var names []string
	for name, value := range map[string]any{
		"member": member{}, "lease": Node{}, "roster": roster{}, "reservation": reservation{}, "sandbox": kept{}, "snapshot": snapshot.Listing{},
		"parcel": sandbox.Bundle{}, "root": transfer.Root{}, "index": transfer.Index{},
		"start": startRequest{}, "started": startReply{}, "select": sandbox.Query{}, "renew": renewal{}, "event": relayed{},
	} {
		names = append(names, testenv.StoredFields(name, reflect.TypeOf(value))...)
	}
	testenv.RequireReleased(t, "testdata/released.txt", names)
}
