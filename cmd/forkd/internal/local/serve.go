package local

import (
	"context"
	"crypto/tls"
	"errors"
	"fmt"
	"io"
	"log/slog"
	"net"
	"net/http"
	"os"
	"slices"
	"sync"
	"syscall"
	"time"

	systemd "github.com/coreos/go-systemd/v22/daemon"

	"github.com/forkd/forkd/bridge"
	"github.com/forkd/forkd/bridge/client"
	"github.com/forkd/forkd/bridge/server"
	"github.com/forkd/forkd/core/base/host"
	"github.com/forkd/forkd/core/config"
	"github.com/forkd/forkd/core/config/datadir"
	"github.com/forkd/forkd/core/engine"
	"github.com/forkd/forkd/core/errdefs"
	"github.com/forkd/forkd/core/image"
	"github.com/forkd/forkd/core/vm/backend"
)

const (
	// drainTimeout is how long calls in flight may take to finish at a stop.
	drainTimeout  = 10 * time.Second
	headerTimeout = 10 * time.Second
	idleTimeout   = 2 * time.Minute
)

// EmulationWarning is shown wherever guests run without KVM.
const EmulationWarning = "guests are emulated: that is slow, and not a security boundary"

func engineOptions(cfg config.Config) (options engine.Options, err error) {
	if options.Registry, err = newRegistry(cfg); err == nil {
		options.Agent, err = image.FindAgent(cfg.Agent)
	}
	return options, err
}

// Serve runs the daemon until ctx ends or a client stops it. Sandboxes run on after that.
func Serve(ctx context.Context, cfg config.Config) error {
	host.SlowRuntimeMonitor()
	var level slog.Level
	if err := level.UnmarshalText([]byte(cfg.LogLevel)); err != nil {
		return err
	}
	recent := &server.RecentLog{}
	slog.SetDefault(slog.New(slog.NewTextHandler(io.MultiWriter(recent, os.Stderr), &slog.HandlerOptions{Level: level})))
	options, err := engineOptions(cfg)
	if err != nil {
		return err
	}
	claim, err := datadir.Acquire(cfg.DataDir)
	if err != nil {
		return err
	}
	defer claim.Release()
	var listeners listeners
	defer listeners.close()
	if err := listeners.open(cfg); err != nil {
		return err
	}
	if options.Registry.Config.Cluster.Address, err = listeners.advertised(cfg); err != nil {
		return err
	}
	options.Accept = func(backends *backend.Set) error {
		err := checkExposure(cfg, backends, cfg.Listen, listeners.public.Addr())
		if err == nil && listeners.peers != nil { // the other nodes would pass calls on
			err = checkExposure(cfg, backends, cfg.Cluster.Listen, listeners.peers.Addr())
		}
		return err
	}
	e, err := engine.Open(ctx, options)
	if err != nil {
		return err
	}
	defer e.Close()
	token, err := datadir.EnsureToken(cfg.DataDir)
	if err != nil {
		return err
	}
	url := localURL("http", listeners.local.Addr().String())
	if err := claim.Announce(url, listeners.tlsURL()); err != nil {
		return err
	}
	logStart(e, url)
	if _, err := systemd.SdNotify(true, systemd.SdNotifyReady); err != nil {
		return err
	}
	listeners.logExposure()
	serving := slices.Compact([]net.Listener{listeners.public, listeners.local})
	if listeners.forwarded != nil {
		serving = append(serving, listeners.forwarded)
	}
	if e.Cluster != nil {
		serving = append(serving, tls.NewListener(listeners.peers, e.Cluster.Peers.TLS))
	}
	return ServeAPI(ctx, serving, server.Options{Engine: e, Token: token, Log: recent})
}

func listen(address string) (net.Listener, error) {
	listener, err := net.Listen("tcp", address)
	if errors.Is(err, syscall.EADDRINUSE) {
		return nil, errdefs.Conflict.Errorf("cannot listen on %s: the address is already in use; choose another with --listen or FORKD_LISTEN", address)
	} else if err != nil {
		return nil, fmt.Errorf("cannot listen on %s: %w", address, err)
	}
	return listener, nil
}

func checkExposure(cfg config.Config, backends *backend.Set, asked string, address net.Addr) error {
	if !backends.Emulated() || client.IsLoopback(address.String()) || cfg.RequireKVM != nil {
		return nil
	}
	_, port, _ := net.SplitHostPort(address.String())
	return errdefs.Unsupported.Errorf("refusing to listen on %s, because %s. Listen on loopback and use a tunnel "+
		"(ssh -L %s:127.0.0.1:%s HOST), or set require_kvm to false", asked, EmulationWarning, port, port)
}

// localURL is how a client on this host reaches a listening address.
func localURL(scheme, address string) string {
	host, port, _ := net.SplitHostPort(address)
	if host == "" || net.ParseIP(host).IsUnspecified() {
		host = "127.0.0.1"
	}
	return scheme + "://" + net.JoinHostPort(host, port)
}

func logStart(e *engine.Engine, url string) {
	backends := e.Backends
	for _, reason := range slices.Concat(backends.Hypervisor.Passed, backends.Storage.Passed, backends.Network.Passed) {
		slog.Info(reason.Error())
	}
	if warning := backends.NetworkWarning(); warning != nil {
		slog.Warn(warning.Error())
	}
	if backends.Emulated() {
		slog.Warn(EmulationWarning)
	}
	logConfinement(e.Config, backends)
	slog.Info("listening", "url", url, "data_dir", e.Config.DataDir, "hypervisor", backends.Hypervisor.Name, "isolation", backends.Isolation(),
		"memory", backends.Memory.Name, "storage", backends.Storage.Name, "network", backends.Network.Name)
}

// ServeAPI serves until ctx ends or a client stops it. It returns only when no handler runs any more,
// so that the engine can be closed.
func ServeAPI(ctx context.Context, listeners []net.Listener, options server.Options) error {
	ctx, options.Stop = context.WithCancel(ctx)
	defer options.Stop()
	lifetime, end := context.WithCancelCause(context.WithoutCancel(ctx))
	options.Lifetime = lifetime

	// A hijacked connection's handler outlasts the server, and one may begin just after Close.
	var admitting sync.RWMutex
	var handlers sync.WaitGroup
	api := bridge.Handler(options)
	httpServer := &http.Server{
		Handler: http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
			if !admitting.TryRLock() {
				panic(http.ErrAbortHandler)
			}
			handlers.Add(1)
			defer handlers.Done()
			admitting.RUnlock()
			api.ServeHTTP(w, r)
		}),
		BaseContext:       func(net.Listener) context.Context { return lifetime },
		ReadHeaderTimeout: headerTimeout,
		IdleTimeout:       idleTimeout,
	}
	failed := make(chan error, len(listeners))
	for _, listener := range listeners {
		go func() { failed <- httpServer.Serve(listener) }()
	}
	var err error
	select {
	case err = <-failed:
	case <-ctx.Done():
	}
	slog.Info("stopping")
	if options.Engine.Cluster != nil {
		options.Engine.Cluster.Leave()
	}
	drain := func(limit time.Duration) {
		draining, cancel := context.WithTimeout(context.WithoutCancel(ctx), limit)
		defer cancel()
		_ = httpServer.Shutdown(draining)
	}
	drain(drainTimeout)
	end(errdefs.Unavailable.Errorf("the daemon is stopping"))
	drain(time.Second) // lets those that were cut short say so
	httpServer.Close()
	admitting.Lock()
	handlers.Wait()
	return err
}
