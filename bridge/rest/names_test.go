package rest

import (
	"testing"

	"github.com/forkd/forkd/core/base/testenv"
)

func TestReleasedRoutesAndFieldsStay(t *testing.T) {
	document := readOpenAPI(t)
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
