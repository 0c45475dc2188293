package plugin

import (
	"context"
	"encoding/json"
	"fmt"
	"io"
	"os"
	"slices"
	"sync"
	"syscall"

	"github.com/hashicorp/go-hclog"
	goplugin "github.com/hashicorp/go-plugin"
	"google.golang.org/grpc"

	"github.com/forkd/forkd/core/base/host"
)

// Serve is a plugin's whole main. It ends the process when the daemon is gone.
// Nothing may be printed to stdout before it, and no child may inherit stdout or stderr.
func (k Kind[Server, Client]) Serve(build func(Env) Server) {
	env := k.begin()
	syscall.CloseOnExec(lifelineFD)
	backend := build(env)
	register := func(server grpc.ServiceRegistrar) { k.Register(server, backend) }
	servePlugin(register, serveDirect(env.socketDir(), register), func() {})
}

// begin is the start of a plugin's or a helper's main.
func (k Kind[Server, Client]) begin() (env Env) {
	if err := json.Unmarshal([]byte(os.Getenv(envVariable)), &env); err != nil {
		fmt.Fprintf(os.Stderr, "This is a %s plugin of forkd, which starts it when the configuration names it.\n", k.Name)
		os.Exit(2)
	}
	host.SlowRuntimeMonitor()
	return env
}

// servePlugin calls leave before the process ends.
func servePlugin(register func(grpc.ServiceRegistrar), interceptor grpc.UnaryServerInterceptor, leave func()) {
	leave = sync.OnceFunc(leave)
	defer leave()
	go func() {
		_, _ = io.Copy(io.Discard, os.NewFile(lifelineFD, "lifeline"))
		leave()
		os.Exit(0)
	}()
	goplugin.Serve(&goplugin.ServeConfig{
		HandshakeConfig: handshake,
		Logger:          hclog.New(&hclog.LoggerOptions{Level: hclog.Warn}),
		Plugins:         goplugin.PluginSet{serviceName: bridge{register: register}},
		GRPCServer: func(options []grpc.ServerOption) *grpc.Server {
			return grpc.NewServer(slices.Concat(options, serverOptions, []grpc.ServerOption{grpc.UnaryInterceptor(interceptor)})...)
		},
	})
}

func intercept(ctx context.Context, request any, _ *grpc.UnaryServerInfo, handle grpc.UnaryHandler) (any, error) {
	if named, ok := request.(interface{ GetId() string }); ok {
		if err := CheckID(named.GetId()); err != nil {
			return nil, toStatus(err)
		}
	}
	reply, err := handle(ctx, request)
	return reply, toStatus(err)
}
