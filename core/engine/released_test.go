package engine

import (
	"compress/gzip"
	"encoding/json"
	"io"
	"maps"
	"os"
	"path/filepath"
	"reflect"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/forkd/forkd/core/base/store"
	"github.com/forkd/forkd/core/base/testenv"
	"github.com/forkd/forkd/core/layer"
	"github.com/forkd/forkd/core/sandbox"
	"github.com/forkd/forkd/core/sandbox/workspace"
	"github.com/forkd/forkd/core/snapshot"
	"github.com/forkd/forkd/core/tenant"
	"github.com/forkd/forkd/core/volume"
)

var tables = map[string]reflect.Type{
	"sandboxes": reflect.TypeFor[sandbox.Record](), "tenants": reflect.TypeFor[tenant.Tenant](),
	"volumes": reflect.TypeFor[volume.Record](), "workspaces": reflect.TypeFor[workspace.Workspace](),
}

func TestReleasedStoredFieldsStay(t *testing.T) {
	roots := map[string]reflect.Type{"manifest": reflect.TypeFor[snapshot.Manifest](), "layer": reflect.TypeFor[layer.Layer]()}
	maps.Copy(roots, tables)
	testenv.RequireReleased(t, "testdata/released.txt", testenv.StoredFields(roots))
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
