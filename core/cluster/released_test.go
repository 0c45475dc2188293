package cluster

import (
	"reflect"
	"testing"

	"github.com/forkd/forkd/core/base/testenv"
	"github.com/forkd/forkd/core/sandbox"
	"github.com/forkd/forkd/core/snapshot"
	"github.com/forkd/forkd/core/snapshot/transfer"
)

// The fields of a sandbox's record and of a manifest are in the list of core/engine.
func TestReleasedStoredFieldsStay(t *testing.T) {
	names := testenv.StoredFields(map[string]reflect.Type{
		"member":      reflect.TypeFor[member](),
		"lease":       reflect.TypeFor[Node](),
		"roster":      reflect.TypeFor[roster](),
		"reservation": reflect.TypeFor[reservation](),
		"sandbox":     reflect.TypeFor[kept](),
		"snapshot":    reflect.TypeFor[snapshot.Listing](),
		"bundle":      reflect.TypeFor[Bundle](),
		"root":        reflect.TypeFor[transfer.Root](),
		"index":       reflect.TypeFor[transfer.Index](),
	}, reflect.TypeFor[sandbox.Record](), reflect.TypeFor[snapshot.Manifest]())
	testenv.RequireReleased(t, "testdata/released.txt", names)
}
