package enginetest

import (
	"context"
	"errors"
	"path"
	"strings"

	"google.golang.org/grpc"
	"google.golang.org/protobuf/proto"

	"github.com/forkd/forkd/core/errdefs"
	"github.com/forkd/forkd/core/plugin"
)

// connection calls a fake directly. As over gRPC, the two sides share no message, and an error keeps only its class and text.
type connection struct {
	host    *Host
	server  any
	methods map[string]grpc.MethodHandler
}

func connect[Server, Client any](h *Host, kind plugin.Kind[Server, Client], server Server) Client {
	c := &connection{host: h, methods: map[string]grpc.MethodHandler{}}
	kind.Register(c, server)
	return kind.NewClient(c)
}

func (c *connection) RegisterService(service *grpc.ServiceDesc, server any) {
	c.server = server
	for _, method := range service.Methods {
		c.methods[method.MethodName] = method.Handler
	}
}

func (*connection) NewStream(context.Context, *grpc.StreamDesc, string, ...grpc.CallOption) (grpc.ClientStream, error) {
	return nil, errors.New("the contracts have no streams")
}

// Invoke is given a route such as /forkd.storage.v1.Storage/SealDisk.
func (c *connection) Invoke(ctx context.Context, route string, request, reply any, _ ...grpc.CallOption) error {
	method := strings.Replace(route[strings.LastIndex(route, ".")+1:], "/", ".", 1)
	var answer any
	err := c.host.intercept(ctx, method, request, func() (err error) {
		c.host.change(func() {
			answer, err = c.methods[path.Base(route)](c.server, ctx, func(into any) error {
				proto.Merge(into.(proto.Message), request.(proto.Message))
				return nil
			}, nil)
		})
		return err
	})
	if err != nil && ctx.Err() != nil {
		return context.Cause(ctx)
	} else if err != nil {
		return errdefs.ClassOf(err).Errorf("%s", err.Error())
	}
	proto.Merge(reply.(proto.Message), answer.(proto.Message))
	return nil
}
