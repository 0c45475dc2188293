package plugin

import (
	"context"
	"errors"
	"log/slog"
	"os"
	"path/filepath"
	"slices"
	"sync"

	"google.golang.org/grpc"
	"google.golang.org/grpc/metadata"
	"google.golang.org/protobuf/proto"

	"github.com/forkd/forkd/core/base/fsutil"
	"github.com/forkd/forkd/core/plugin/internal/direct"
)

const (
	directSocket = "direct.sock"
	// directHeader on a reply names a socket on which the backend takes the same calls for less CPU.
	directHeader = "forkd-direct"
)

type unhurried struct{ grpc.EmptyCallOption }

// Unhurried lets a call wait up to a second for another to travel with, so that it wakes the plugin no extra time.
func Unhurried() grpc.CallOption { return unhurried{} }

// serveDirect returns the interceptor for the backend's gRPC server, which tells the daemon of the socket.
func serveDirect(dir string, register func(grpc.ServiceRegistrar)) grpc.UnaryServerInterceptor {
	path := filepath.Join(dir, directSocket)
	_ = os.Remove(path) // a dead process's
	listener, err := fsutil.Listen(path)
	if err != nil {
		slog.Warn("all calls take the slower way, over gRPC", "error", err)
		return intercept
	}
	server := &direct.Server{Interceptor: intercept}
	register(server)
	go server.Serve(listener)
	return func(ctx context.Context, request any, info *grpc.UnaryServerInfo, handle grpc.UnaryHandler) (any, error) {
		_ = grpc.SetHeader(ctx, metadata.Pairs(directHeader, path))
		return intercept(ctx, request, info, handle)
	}
}

// route is the daemon's way to one run of a plugin.
type route struct {
	conn *grpc.ClientConn

	mu     sync.Mutex
	direct *direct.Client
	closed bool
}

// invoke repeats over gRPC a call whose direct connection breaks, since only the plugin can replace a dead helper.
func (r *route) invoke(ctx context.Context, method string, request, reply any, options []grpc.CallOption) error {
	r.mu.Lock()
	client := r.direct
	r.mu.Unlock()
	if client != nil && !client.IsBroken() {
		hurried := !slices.Contains(options, Unhurried())
		if err := client.Invoke(ctx, method, request.(proto.Message), reply.(proto.Message), hurried); !errors.Is(err, direct.ErrBroken) {
			return err
		}
	}
	var header metadata.MD
	err := r.conn.Invoke(ctx, method, request, reply, append(slices.Clip(options), grpc.Header(&header))...)
	if offered := header[directHeader]; len(offered) > 0 {
		r.connect(ctx, offered[0])
	}
	return err
}

func (r *route) connect(ctx context.Context, path string) {
	r.mu.Lock()
	defer r.mu.Unlock()
	if r.closed || (r.direct != nil && !r.direct.IsBroken()) {
		return
	}
	if conn, err := fsutil.DialUnix(ctx, path); err == nil {
		r.direct = direct.NewClient(conn)
	}
}

func (r *route) close() {
	r.mu.Lock()
	defer r.mu.Unlock()
	if r.closed = true; r.direct != nil {
		r.direct.Close()
	}
}
