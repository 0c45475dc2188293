package rest

import (
	"encoding/json"
	"net/http"
	"net/http/httptest"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/forkd/forkd/bridge/server"
	"github.com/forkd/forkd/core/base/testenv"
	"github.com/forkd/forkd/core/engine"
	"github.com/forkd/forkd/core/sandbox"
)

func TestReleasedRoutesAndFieldsStay(t *testing.T) {
	request, reply := httptest.NewRequest(http.MethodGet, "http://localhost/openapi.json", nil), httptest.NewRecorder()
	request.Header.Set("Authorization", "Bearer token")
	// Routes take methods of the service as they are registered, and this request calls none.
	Handler(server.New(server.Options{Engine: &engine.Engine{Sandboxes: struct{ sandbox.Service }{}}, Token: "token"}), nil).ServeHTTP(reply, request)
	var document struct {
		Paths map[string]map[string]struct {
			OperationID string
			Parameters  []struct{ Name, In string }
			Responses   map[string]any
		}
		Components struct {
			Schemas map[string]struct{ Properties map[string]any }
		}
	}
	require.NoError(t, json.Unmarshal(reply.Body.Bytes(), &document))
	var names []string
	for path, operations := range document.Paths {
		for method, operation := range operations {
			route := method + " " + path
			for _, parameter := range operation.Parameters {
				// The route shows the parameters of its path, and a header means the same on every route.
				switch parameter.In {
				case "query":
					names = append(names, route+" takes "+parameter.Name)
				case "header":
					names = append(names, "header "+parameter.Name)
				}
			}
			for status := range operation.Responses {
				if status != "default" {
					names = append(names, route+" is "+operation.OperationID+" and answers "+status)
				}
			}
		}
	}
	for name, schema := range document.Components.Schemas {
		for field := range schema.Properties {
			names = append(names, name+"."+field)
		}
	}
	testenv.RequireReleased(t, "testdata/released.txt", names)
}
