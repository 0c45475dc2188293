package cluster

import (
	"reflect"
	"testing"

	"github.com/forkd/forkd/core/base/testenv"
	"github.com/forkd/forkd/core/cluster/membership"
	"github.com/forkd/forkd/core/cluster/migration"
	"github.com/forkd/forkd/core/cluster/quota"
	"github.com/forkd/forkd/core/sandbox"
	"github.com/forkd/forkd/core/snapshot"
	"github.com/forkd/forkd/core/snapshot/transfer"
)

// The fields of a sandbox's record and of a manifest are in the list of core/engine.
func TestReleasedStoredFieldsStay(t *testing.T) {
	names := testenv.StoredFields(map[string]reflect.Type{
		"member":      reflect.TypeFor[membership.Identity](),
		"lease":       reflect.TypeFor[Node](),
		"roster":      reflect.TypeFor[roster](),
		"reservation": reflect.TypeFor[quota.Reservation](),
		"sandbox":     reflect.TypeFor[migration.Record](),
		"snapshot":    reflect.TypeFor[snapshot.Listing](),
		"bundle":      reflect.TypeFor[migration.Bundle](),
		"root":        reflect.TypeFor[transfer.Root](),
		"index":       reflect.TypeFor[transfer.Index](),
	}, reflect.TypeFor[sandbox.Record](), reflect.TypeFor[snapshot.Manifest]())
	testenv.RequireReleased(t, "testdata/released.txt", names)
}
