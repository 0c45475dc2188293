package version

import (
	"go/ast"
	"go/parser"
	"go/token"
	"go/types"
	"path/filepath"
	"reflect"
	"slices"
	"strings"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/forkd/forkd/core/base/testenv"
)

// declared lists a package's exported names with their types. A field of a protocol has its number too.
func declared(t *testing.T, dir string) (names []string) {
	files, _ := filepath.Glob(filepath.Join("../../..", dir, "*.go"))
	require.NotEmpty(t, files, dir)
	for _, path := range files {
		if strings.HasSuffix(path, "_test.go") {
			continue
		}
		file, err := parser.ParseFile(token.NewFileSet(), path, nil, parser.SkipObjectResolution)
		require.NoError(t, err)
		ast.FileExports(file)
		ast.Inspect(file, func(node ast.Node) bool {
			switch node := node.(type) {
			case *ast.FuncDecl:
				// The methods of generated code follow from its fields and interfaces.
				if node.Recv == nil {
					names = append(names, node.Name.Name+signature(node.Type))
				} else if owner := strings.TrimPrefix(types.ExprString(node.Recv.List[0].Type), "*"); ast.IsExported(owner) && !strings.HasSuffix(path, ".pb.go") {
					names = append(names, owner+"."+node.Name.Name+signature(node.Type))
				}
			case *ast.ValueSpec:
				for i, name := range node.Names {
					if names = append(names, name.Name); strings.HasSuffix(path, ".pb.go") && i < len(node.Values) {
						if value, ok := node.Values[i].(*ast.BasicLit); ok {
							names[len(names)-1] += " = " + value.Value
						}
					}
				}
			case *ast.TypeSpec:
				names = append(append(names, node.Name.Name), members(node)...)
			default:
				return true
			}
			return false
		})
	}
	for i := range names {
		names[i] = dir + " " + names[i]
	}
	return names
}

func members(spec *ast.TypeSpec) (names []string) {
	var fields []*ast.Field
	switch kind := spec.Type.(type) {
	case *ast.StructType:
		fields = kind.Fields.List
	case *ast.InterfaceType:
		fields = kind.Methods.List
	}
	for _, field := range fields {
		kind := " " + types.ExprString(field.Type)
		if function, ok := field.Type.(*ast.FuncType); ok {
			kind = signature(function)
		} else if field.Tag != nil {
			if tag := strings.Split(reflect.StructTag(strings.Trim(field.Tag.Value, "`")).Get("protobuf"), ","); len(tag) > 1 {
				kind += " = " + tag[1]
			}
		}
		if field.Names == nil {
			names = append(names, spec.Name.Name+" embeds"+kind)
		}
		for _, name := range field.Names {
			names = append(names, spec.Name.Name+"."+name.Name+kind)
		}
	}
	return names
}

// signature leaves out the names of parameters, which no caller depends on.
func signature(function *ast.FuncType) (text string) {
	for _, list := range []*ast.FieldList{function.Params, function.Results} {
		if list != nil {
			var kinds []string
			for _, field := range list.List {
				kinds = append(kinds, slices.Repeat([]string{types.ExprString(field.Type)}, max(1, len(field.Names)))...)
			}
			text += "(" + strings.Join(kinds, ", ") + ")"
		}
	}
	return text
}

func TestReleasedGoNamesStay(t *testing.T) {
	var names []string
	for _, dir := range []string{
		"bridge/api", "bridge/client", "core/errdefs", "core/layer", "core/plugin", "core/plugin/conformance",
		"core/plugin/hypervisor", "core/plugin/memory", "core/plugin/network", "core/plugin/storage",
	} {
		names = append(names, declared(t, dir)...)
	}
	testenv.RequireReleased(t, "testdata/released-go.txt", names)
}

// The agent in a user's snapshot is as old as that.
func TestReleasedAgentMessagesStay(t *testing.T) {
	numbered := slices.DeleteFunc(declared(t, "core/guest/wire"), func(name string) bool { return !strings.Contains(name, " = ") })
	testenv.RequireReleased(t, "testdata/released-agent.txt", numbered)
}
