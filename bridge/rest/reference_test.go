package rest

import (
	"encoding/json"
	"fmt"
	"maps"
	"net/http"
	"net/http/httptest"
	"path"
	"slices"
	"strconv"
	"strings"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/forkd/forkd/bridge/server"
	"github.com/forkd/forkd/core/base/testenv"
	"github.com/forkd/forkd/core/engine"
	"github.com/forkd/forkd/core/sandbox"
)

type schema struct {
	Ref                        string `json:"$ref"`
	Type, AdditionalProperties any
	Description                string
	Enum                       []any
	Minimum, Maximum           *float64
	Required                   []string
	Items                      *schema
	Properties                 map[string]schema
}

type content struct {
	Content map[string]struct{ Schema schema }
}

type operation struct {
	OperationID, Summary, Description string
	Parameters                        []struct{ Name, In, Description string }
	RequestBody                       content
	Responses                         map[string]content
}

type openAPI struct {
	Paths      map[string]map[string]operation
	Components struct{ Schemas map[string]schema }
}

func readOpenAPI(t *testing.T) (document openAPI) {
	request, reply := httptest.NewRequest(http.MethodGet, "http://localhost/openapi.json", nil), httptest.NewRecorder()
	request.Header.Set("Authorization", "Bearer token")
	// Routes take methods of the service as they are registered, and this request calls none.
	Handler(server.New(server.Options{Engine: &engine.Engine{Sandboxes: struct{ sandbox.Service }{}}, Token: "token"}), nil).ServeHTTP(reply, request)
	require.NoError(t, json.Unmarshal(reply.Body.Bytes(), &document))
	return document
}

func (s schema) kind() string {
	kind := fmt.Sprint(s.Type)
	if nullable, isList := s.Type.([]any); isList {
		kind = fmt.Sprint(nullable[0])
	}
	values, isMap := s.AdditionalProperties.(map[string]any)
	switch name := path.Base(s.Ref); {
	case s.Ref != "":
		return fmt.Sprintf("[%s](#%s)", name, strings.ToLower(name))
	case s.Items != nil:
		return "list of " + s.Items.kind()
	case isMap:
		reference, _ := values["$ref"].(string)
		return "map to " + schema{Ref: reference, Type: values["type"]}.kind()
	case s.Enum != nil:
		return "`" + strings.ReplaceAll(strings.Trim(fmt.Sprint(s.Enum), "[]"), " ", "`, `") + "`"
	case s.Minimum != nil && s.Maximum != nil:
		return kind + ", " + strconv.FormatFloat(*s.Minimum, 'f', -1, 64) + " to " + strconv.FormatFloat(*s.Maximum, 'f', -1, 64)
	case s.Type == nil:
		return "any"
	}
	return kind
}

func (c content) kind() string {
	var kinds []string
	for _, media := range slices.Sorted(maps.Keys(c.Content)) {
		switch kind := c.Content[media].Schema.kind(); media {
		case jsonType:
			kinds = append(kinds, kind)
		case linesType:
			kinds = append(kinds, "JSON lines of "+kind)
		default:
			kinds = append(kinds, "`"+media+"`")
		}
	}
	return strings.Join(kinds, " or ")
}

func (o operation) row(method, route string) []string {
	var request, replies []string
	if body := o.RequestBody.kind(); body != "" {
		request = append(request, body)
	}
	for _, parameter := range o.Parameters {
		if parameter.In != "path" && !strings.HasPrefix(parameter.Name, "Idempoten") {
			request = append(request, strings.TrimSuffix(fmt.Sprintf("`%s%s` (%s)", map[string]string{"query": "?"}[parameter.In], parameter.Name, parameter.Description), " ()"))
		}
	}
	for _, status := range slices.Sorted(maps.Keys(o.Responses)) {
		if status != "default" {
			replies = append(replies, strings.TrimSpace(status+" "+o.Responses[status].kind()))
		}
	}
	return []string{strings.ToUpper(method) + " `" + route + "`", strings.TrimSuffix(o.Summary+". "+o.Description, ". "), strings.Join(request, ", "), strings.Join(replies, "; ")}
}

func TestTheReferenceIsCurrent(t *testing.T) {
	document, page, groups := readOpenAPI(t), testenv.Page{}, map[string][][]string{}
	for _, route := range slices.Sorted(maps.Keys(document.Paths)) {
		group := "the daemon"
		for _, kind := range []string{"sandboxes", "snapshots", "tenants", "volumes", "workspaces"} {
			if strings.HasPrefix(route, "/v1/"+kind) {
				group = kind
			}
		}
		for _, method := range []string{"get", "post", "put", "patch", "delete"} {
			if o, found := document.Paths[route][method]; found {
				groups[group] = append(groups[group], o.row(method, route))
			}
		}
	}
	for _, group := range slices.Sorted(maps.Keys(groups)) {
		page.Paragraph("## Routes for %s", group)
		page.Table([]string{"Route", "Does", "Takes", "Replies"}, groups[group])
	}
	page.Paragraph("## Objects")
	for _, name := range slices.Sorted(maps.Keys(document.Components.Schemas)) {
		var rows [][]string
		object := document.Components.Schemas[name]
		for _, field := range slices.Sorted(maps.Keys(object.Properties)) {
			kind := object.Properties[field].kind()
			if strings.HasSuffix(name, "Request") && slices.Contains(object.Required, field) {
				kind += ", required"
			}
			rows = append(rows, []string{"`" + field + "`", kind, object.Properties[field].Description})
		}
		page.Paragraph("### %s", name)
		page.Table([]string{"Field", "Type", "Meaning"}, rows)
	}
	page.RequireIn(t, "../../docs/reference/rest.md")
}
