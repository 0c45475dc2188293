// Package plugin runs backends out of process, over go-plugin and gRPC. Its
// subpackages hold the four contracts and their conformance suites.
//
// Plugins carry control only: paths, handles and settings. Every call names an
// id that core chose and is safe to repeat.
package plugin

import (
	"context"
	"regexp"
	"slices"

	goplugin "github.com/hashicorp/go-plugin"
	"google.golang.org/grpc"

	"github.com/forkd/forkd/core/base/fsutil"
	"github.com/forkd/forkd/core/errdefs"
	"github.com/forkd/forkd/core/plugin/internal/direct"
)

// ProtocolVersion changes only if old plugins can no longer be served.
const ProtocolVersion = 1

const (
	envVariable = "FORKD_PLUGIN_ENV"
	// lifelineFD is a pipe whose other end only the daemon holds.
	lifelineFD  = 3
	serviceName = "backend"
	// window is fixed, since gRPC would otherwise follow each call with a ping to size it.
	window = 1 << 20
)

var (
	dialOptions   = []grpc.DialOption{grpc.WithStaticStreamWindowSize(window), grpc.WithStaticConnWindowSize(window)}
	serverOptions = []grpc.ServerOption{grpc.StaticStreamWindowSize(window), grpc.StaticConnWindowSize(window), grpc.MaxRecvMsgSize(direct.MaxMessage)}
)

var handshake = goplugin.HandshakeConfig{
	ProtocolVersion:  ProtocolVersion,
	MagicCookieKey:   "FORKD_PLUGIN",
	MagicCookieValue: "forkd",
}

// Kind is one contract, with its server and client interfaces.
type Kind[Server, Client any] struct {
	Name      string
	Register  func(grpc.ServiceRegistrar, Server)
	NewClient func(grpc.ClientConnInterface) Client
	// Unimplemented refuses every call.
	Unimplemented Server
}

// Env is what a plugin is told when it starts.
type Env struct {
	// DataDir is the daemon's data directory.
	DataDir string `json:"data_dir"`
	// StateDir is this plugin's own directory. It lasts across restarts.
	StateDir string `json:"state_dir"`
	// Settings come from the configuration.
	Settings map[string]string `json:"settings"`
}

// socketDir is emptied when the plugin is first started, and removed with it.
func (e Env) socketDir() string { return e.StateDir + ".socket" }

var idPattern = regexp.MustCompile(`^[A-Za-z0-9][A-Za-z0-9_-]{0,63}$`)

// CheckID refuses ids that are not safe as file names. Serve applies it to every request's own id.
func CheckID(ids ...string) error {
	for _, id := range ids {
		if !idPattern.MatchString(id) {
			return errdefs.Invalid.Errorf("%.80q is not a valid id", id)
		}
	}
	return nil
}

// IDsIn lists the entries of a directory that are named by an id. A missing directory has none.
func IDsIn(dir string) ([]string, error) {
	names, err := fsutil.Names(dir)
	return slices.DeleteFunc(names, func(name string) bool { return !idPattern.MatchString(name) }), err
}

// bridge hands go-plugin's server and connection to a contract.
type bridge struct {
	goplugin.NetRPCUnsupportedPlugin
	register func(grpc.ServiceRegistrar)
}

func (b bridge) GRPCServer(_ *goplugin.GRPCBroker, server *grpc.Server) error {
	b.register(server)
	return nil
}

func (bridge) GRPCClient(_ context.Context, _ *goplugin.GRPCBroker, conn *grpc.ClientConn) (any, error) {
	return conn, nil
}
