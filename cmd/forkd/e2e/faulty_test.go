package e2e

import (
	"context"
	"fmt"
	"os"
	"path/filepath"
	"slices"
	"strconv"
	"strings"
	"syscall"
	"testing"

	"github.com/stretchr/testify/require"
	"google.golang.org/grpc"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"

	"github.com/forkd/forkd/core/base/testenv"
	"github.com/forkd/forkd/core/plugin"
	"github.com/forkd/forkd/core/plugin/hypervisor"
	"github.com/forkd/forkd/core/plugin/storage"
	"github.com/forkd/forkd/plugins/hypervisor/firecracker"
	"github.com/forkd/forkd/plugins/hypervisor/qemu"
	"github.com/forkd/forkd/plugins/storage/files"
	"github.com/forkd/forkd/plugins/storage/layers"
)

// The test program doubles as a plugin: a real backend, whose next call of a
// method fails if a file is named after it.
const faultyPlugin, faultsVariable = "serve-faulty", "FORKD_TEST_FAULTS"

func serveFaulty(backend string) {
	switch backend {
	case "layers":
		faulty(storage.Kind).ServeDetached(layers.New)
	case "files":
		faulty(storage.Kind).Serve(files.New)
	default:
		build := map[string]func(plugin.Env) hypervisor.HypervisorServer{"qemu": qemu.New, "firecracker": firecracker.New}[backend]
		faulty(hypervisor.Kind).Serve(func(env plugin.Env) hypervisor.HypervisorServer {
			env.Settings = map[string]string{"path": os.Getenv("FORKD_" + strings.ToUpper(backend))}
			return build(env)
		})
	}
}

func faulty[Server, Client any](kind plugin.Kind[Server, Client]) plugin.Kind[Server, Client] {
	register := kind.Register
	kind.Register = func(registrar grpc.ServiceRegistrar, server Server) { register(faultyRegistrar{registrar}, server) }
	return kind
}

type faultyRegistrar struct{ grpc.ServiceRegistrar }

func (r faultyRegistrar) RegisterService(desc *grpc.ServiceDesc, server any) {
	wrapped := *desc
	wrapped.Methods = slices.Clone(desc.Methods)
	for i, method := range desc.Methods {
		armed := func(when string) bool {
			return os.Remove(filepath.Join(os.Getenv(faultsVariable), when+" "+method.MethodName)) == nil
		}
		wrapped.Methods[i].Handler = func(server any, ctx context.Context, decode func(any) error, intercept grpc.UnaryServerInterceptor) (any, error) {
			failure := status.Error(codes.ResourceExhausted, "injected: "+syscall.ENOSPC.Error())
			// Behind a forwarding plugin, the backend itself has the fault.
			if _, forwards := server.(storage.UnimplementedStorageServer); forwards {
				return method.Handler(server, ctx, decode, intercept)
			}
			if armed("before") {
				return nil, failure
			}
			reply, err := method.Handler(server, ctx, decode, intercept)
			recordOrKill(method.MethodName)
			if err == nil && armed("after") {
				return nil, failure
			}
			return reply, err
		}
	}
	r.ServiceRegistrar.RegisterService(&wrapped, server)
}

// traceFile, while it exists, gets the name of each method that has been called.
const traceFile = "trace"

// recordOrKill kills the daemon whose pid the test has put in a file that is named after the method.
func recordOrKill(method string) {
	dir := os.Getenv(faultsVariable)
	if trace, err := os.OpenFile(filepath.Join(dir, traceFile), os.O_WRONLY|os.O_APPEND, 0); err == nil {
		fmt.Fprintln(trace, method)
		trace.Close()
	}
	armed := filepath.Join(dir, "kill after "+method)
	content, _ := os.ReadFile(armed)
	if pid, _ := strconv.Atoi(string(content)); pid > 1 && os.Remove(armed) == nil {
		_ = syscall.Kill(pid, syscall.SIGKILL)
	}
}

func (d *daemon) faultsDir() string {
	at := slices.IndexFunc(d.env, func(entry string) bool { return strings.HasPrefix(entry, faultsVariable+"=") })
	return strings.TrimPrefix(d.env[at], faultsVariable+"=")
}

// newFaultyDaemon also returns a function that arms a fault, such as "after Capture".
func newFaultyDaemon(t *testing.T, storageBackend string) (d *daemon, arm func(fault string) (fired func() bool)) {
	self, err := os.Executable()
	require.NoError(t, err)
	dir := t.TempDir()
	for kind, backend := range map[string]string{"hypervisor": testenv.Hypervisor(), "storage": storageBackend} {
		script := fmt.Sprintf("#!/bin/sh\nexec '%s' %s %s\n", self, faultyPlugin, backend)
		require.NoError(t, os.WriteFile(filepath.Join(dir, "forkd-plugin-"+kind+"-faulty"), []byte(script), 0o700))
	}
	d = newDaemonOn(t, "FORKD_PLUGIN_DIR="+dir, "FORKD_HYPERVISOR=faulty", "FORKD_STORAGE=faulty", faultsVariable+"="+dir)
	return d, func(fault string) func() bool {
		require.NoError(t, os.WriteFile(filepath.Join(dir, fault), nil, 0o600))
		return func() bool { return os.Remove(filepath.Join(dir, fault)) != nil }
	}
}
