package engine

import (
	"compress/gzip"
	"encoding/json"
	"io"
	"os"
	"path/filepath"
	"reflect"
	"strings"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/forkd/forkd/core/layer"
	"github.com/forkd/forkd/core/sandbox"
	"github.com/forkd/forkd/core/snapshot"
	"github.com/forkd/forkd/core/store"
	"github.com/forkd/forkd/core/tenant"
	"github.com/forkd/forkd/core/testenv"
	"github.com/forkd/forkd/core/volume"
	"github.com/forkd/forkd/core/workspace"
)

var tables = map[string]reflect.Type{
	"sandboxes": reflect.TypeFor[sandbox.Record](), "tenants": reflect.TypeFor[tenant.Tenant](),
	"volumes": reflect.TypeFor[volume.Record](), "workspaces": reflect.TypeFor[workspace.Workspace](),
}

// storedFields lists the leaves of a type's JSON.
func storedFields(path string, kind reflect.Type) (names []string) {
	switch {
	case kind.Implements(reflect.TypeFor[json.Marshaler]()):
		return []string{path + " " + kind.Name()}
	case kind.Kind() == reflect.Pointer:
		return storedFields(path, kind.Elem())
	case kind.Kind() == reflect.Slice || kind.Kind() == reflect.Map:
		return storedFields(path+"[]", kind.Elem())
	case kind.Kind() != reflect.Struct:
		return []string{path + " " + kind.Kind().String()}
	}
	for field := range kind.Fields() {
		switch name, _, _ := strings.Cut(field.Tag.Get("json"), ","); {
		case name == "-" || !field.IsExported():
		case name == "" && field.Anonymous:
			names = append(names, storedFields(path, field.Type)...)
		case name == "":
			names = append(names, storedFields(path+"."+field.Name, field.Type)...)
		default:
			names = append(names, storedFields(path+"."+name, field.Type)...)
		}
	}
	return names
}

func TestReleasedStoredFieldsStay(t *testing.T) {
	names := append(storedFields("manifest", reflect.TypeFor[snapshot.Manifest]()), storedFields("layer", reflect.TypeFor[layer.Layer]())...)
	for table, kind := range tables {
		names = append(names, storedFields(table, kind)...)
	}
	testenv.RequireReleased(t, "testdata/released.txt", names)
}

func TestAStoreOfSchemaOneLosesNothing(t *testing.T) {
	golden, err := os.Open("testdata/store-1.db.gz")
	require.NoError(t, err)
	defer golden.Close()
	unpacked, err := gzip.NewReader(golden)
	require.NoError(t, err)
	content, err := io.ReadAll(unpacked)
	require.NoError(t, err)
	path := filepath.Join(t.TempDir(), "store.db")
	require.NoError(t, os.WriteFile(path, content, 0o600))
	opened, err := store.Open(path)
	require.NoError(t, err)
	defer opened.Close()
	require.NoError(t, opened.Check())

	for table, kind := range tables {
		stored, err := store.NewTable[json.RawMessage](opened, table, nil).All()
		require.NoError(t, err)
		require.NotEmpty(t, stored, table)
		for _, text := range stored {
			record := reflect.New(kind).Interface()
			require.NoError(t, json.Unmarshal(text, record))
			again, err := json.Marshal(record)
			require.NoError(t, err)
			require.JSONEq(t, string(text), string(again))
		}
	}
}
