package version_test

import (
	"cmp"
	"fmt"
	"go/ast"
	"go/parser"
	"go/token"
	"go/types"
	"path/filepath"
	"slices"
	"strings"
	"testing"

	"github.com/stretchr/testify/require"
	"google.golang.org/protobuf/proto"
	"google.golang.org/protobuf/reflect/protodesc"
	"google.golang.org/protobuf/reflect/protoreflect"
	"google.golang.org/protobuf/reflect/protoregistry"
	"google.golang.org/protobuf/types/descriptorpb"

	"github.com/forkd/forkd/core/base/testenv"
	"github.com/forkd/forkd/core/guest/wire"
	"github.com/forkd/forkd/core/plugin/hypervisor"
	"github.com/forkd/forkd/core/plugin/memory"
	"github.com/forkd/forkd/core/plugin/network"
	"github.com/forkd/forkd/core/plugin/storage"
)

// declared lists the exported names of a package's hand-written files, with their types.
func declared(t *testing.T, dir string) (names []string) {
	files, _ := filepath.Glob(filepath.Join("../../..", dir, "*.go"))
	require.NotEmpty(t, files, dir)
	for _, path := range files {
		if strings.HasSuffix(path, "_test.go") || strings.HasSuffix(path, ".pb.go") {
			continue
		}
		file, err := parser.ParseFile(token.NewFileSet(), path, nil, parser.SkipObjectResolution)
		require.NoError(t, err)
		ast.FileExports(file)
		ast.Inspect(file, func(node ast.Node) bool {
			switch node := node.(type) {
			case *ast.FuncDecl:
				if node.Recv == nil {
					names = append(names, node.Name.Name+signature(node.Type))
				} else if owner := strings.TrimPrefix(types.ExprString(node.Recv.List[0].Type), "*"); ast.IsExported(owner) {
					names = append(names, owner+"."+node.Name.Name+signature(node.Type))
				} else if strings.HasSuffix(owner, "Calls") { // which client.Client embeds
					names = append(names, "Client."+node.Name.Name+signature(node.Type))
				}
			case *ast.ValueSpec:
				for _, name := range node.Names {
					names = append(names, name.Name)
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
	// The docs show the fields of bridge/api as JSON, and the list of bridge/rest has those.
	names := slices.DeleteFunc(declared(t, "bridge/api"), func(name string) bool {
		return strings.Contains(name, ".") && !strings.Contains(name, "(")
	})
	for _, dir := range []string{
		"bridge/client", "core/errdefs", "core/layer", "core/plugin", "core/plugin/conformance",
		"core/plugin/hypervisor", "core/plugin/memory", "core/plugin/network", "core/plugin/storage",
	} {
		names = append(names, declared(t, dir)...)
	}
	testenv.RequireReleased(t, "testdata/released-go.txt", names)
}

// protocol lists the calls, fields and enum values of a protobuf package. The generated Go code follows from them.
func protocol(member proto.Message) (names []string) {
	name := member.ProtoReflect().Descriptor().ParentFile().Package()
	protoregistry.GlobalFiles.RangeFilesByPackage(name, func(descriptor protoreflect.FileDescriptor) bool {
		file := protodesc.ToFileDescriptorProto(descriptor)
		names = append(names, definitions(string(name), file.MessageType, file.EnumType)...)
		for _, service := range file.Service {
			for _, call := range service.Method {
				names = append(names, fmt.Sprintf("%s.%s.%s(%s) %s", name, service.GetName(), call.GetName(), call.GetInputType(), call.GetOutputType()))
			}
		}
		return true
	})
	for i := range names {
		names[i] = strings.ReplaceAll(names[i], "."+string(name)+".", "")
	}
	return names
}

func definitions(scope string, messages []*descriptorpb.DescriptorProto, enums []*descriptorpb.EnumDescriptorProto) (names []string) {
	for _, enum := range enums {
		for _, value := range enum.Value {
			names = append(names, fmt.Sprintf("%s.%s = %d", scope, value.GetName(), value.GetNumber()))
		}
	}
	for _, message := range messages {
		scope := scope + "." + message.GetName()
		names = append(names, definitions(scope, message.NestedType, message.EnumType)...)
		for _, field := range message.Field {
			kind := cmp.Or(field.GetTypeName(), strings.ToLower(strings.TrimPrefix(field.GetType().String(), "TYPE_")))
			if field.GetLabel() == descriptorpb.FieldDescriptorProto_LABEL_REPEATED {
				kind = "repeated " + kind
			}
			names = append(names, fmt.Sprintf("%s.%s = %d %s", scope, field.GetName(), field.GetNumber(), kind))
		}
	}
	return names
}

func TestReleasedPluginContractsStay(t *testing.T) {
	names := slices.Concat(protocol(&hypervisor.Info{}), protocol(&memory.Info{}), protocol(&network.Info{}), protocol(&storage.Info{}))
	testenv.RequireReleased(t, "testdata/released-plugins.txt", names)
}

// A stored snapshot holds the agent of the release that made it.
func TestReleasedAgentMessagesStay(t *testing.T) {
	testenv.RequireReleased(t, "testdata/released-agent.txt", protocol(&wire.Command{}))
}
