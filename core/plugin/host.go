package plugin

import (
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"log/slog"
	"os"
	"os/exec"
	"path/filepath"
	"sync"
	"syscall"
	"time"

	"github.com/hashicorp/go-hclog"
	goplugin "github.com/hashicorp/go-plugin"
	"google.golang.org/grpc"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"

	"github.com/forkd/forkd/core/errdefs"
)

const (
	minRestartDelay = 50 * time.Millisecond
	maxRestartDelay = 5 * time.Second
	// exitNotice is how long a broken connection may precede the news of the plugin's exit.
	exitNotice = time.Second
)

// Spec says how to start one backend.
type Spec struct {
	Name string
	// Command is the program and its arguments.
	Command  []string
	DataDir  string
	Settings map[string]string
	// Cgroup is the directory of the v2 group that it starts in, or empty for this process's.
	Cgroup string
}

// Process is a running backend. One that dies is started again by the next
// call, with back-off, and the call that it interrupted is sent once more.
type Process struct {
	title   string
	command []string
	cgroup  string
	env     Env
	// sockets is open so that the path to its socket is short, however long the data directory's is.
	sockets *os.File

	mu      sync.Mutex
	run     *run
	started time.Time
	delay   time.Duration
	closed  bool
}

// run is one life of the plugin's process.
type run struct {
	client   *goplugin.Client
	lifeline *os.File
	route
}

// Start runs a backend of this kind. Close the Process to end it.
func (k Kind[Server, Client]) Start(spec Spec) (Client, *Process, error) {
	p := &Process{
		title:   fmt.Sprintf("the %s plugin %q", k.Name, spec.Name),
		command: spec.Command,
		cgroup:  spec.Cgroup,
		env:     Env{DataDir: spec.DataDir, StateDir: filepath.Join(spec.DataDir, "run", k.Name+"."+spec.Name), Settings: spec.Settings},
	}
	socketDir := p.env.socketDir()
	err := errors.Join(os.RemoveAll(socketDir), os.MkdirAll(socketDir, 0o700), os.MkdirAll(p.env.StateDir, 0o700))
	if err == nil {
		p.sockets, err = os.Open(socketDir)
	}
	if err == nil {
		_, err = p.current()
	}
	if err != nil {
		p.Close()
		var none Client
		return none, nil, err
	}
	return k.NewClient(connection{p}), p, nil
}

// Pid returns the plugin's process id, or 0 if it is not running.
func (p *Process) Pid() int {
	p.mu.Lock()
	defer p.mu.Unlock()
	if p.run == nil || p.run.client.Exited() {
		return 0
	}
	return p.run.client.ReattachConfig().Pid
}

// Close ends the plugin. The VMMs and helpers that it started live on.
func (p *Process) Close() {
	p.mu.Lock()
	defer p.mu.Unlock()
	p.closed = true
	p.endRun()
	if p.sockets != nil {
		p.sockets.Close()
		_ = os.RemoveAll(p.sockets.Name())
	}
	_ = os.Remove(p.env.StateDir) // only if it holds nothing
}

func (p *Process) endRun() {
	if p.run != nil {
		p.run.close()
		p.run.client.Kill()
		p.run.lifeline.Close()
		p.run = nil
	}
}

func (p *Process) current() (*run, error) {
	p.mu.Lock()
	defer p.mu.Unlock()
	if p.closed {
		return nil, errdefs.Unavailable.Errorf("%s has been shut down", p.title)
	}
	if p.run != nil && !p.run.client.Exited() {
		return p.run, nil
	}
	if !p.started.IsZero() {
		slog.Warn("restarting " + p.title)
		p.endRun()
		if time.Since(p.started) > 2*maxRestartDelay {
			p.delay = 0
		}
		time.Sleep(p.delay)
		p.delay = min(max(2*p.delay, minRestartDelay), maxRestartDelay)
	}
	p.started = time.Now()
	var err error
	if p.run, err = p.launch(); err != nil {
		return nil, errdefs.Unavailable.Errorf("starting %s: %w", p.title, err)
	}
	return p.run, nil
}

func (p *Process) launch() (*run, error) {
	env, err := json.Marshal(p.env)
	if err != nil {
		return nil, err
	}
	theirs, ours, err := os.Pipe()
	if err != nil {
		return nil, err
	}
	defer theirs.Close()
	cmd := exec.Command(p.command[0], p.command[1:]...)
	cmd.ExtraFiles = []*os.File{theirs}
	// In a group of its own, Ctrl-C at the daemon's terminal leaves it to finish the calls in flight.
	cmd.SysProcAttr = &syscall.SysProcAttr{Setpgid: true}
	if p.cgroup != "" {
		group, err := os.Open(p.cgroup)
		if err != nil {
			return nil, errors.Join(err, ours.Close())
		}
		defer group.Close()
		cmd.SysProcAttr.UseCgroupFD, cmd.SysProcAttr.CgroupFD = true, int(group.Fd())
	}
	cmd.Env = append(os.Environ(),
		envVariable+"="+string(env),
		fmt.Sprintf("%s=/proc/%d/fd/%d", goplugin.EnvUnixSocketDir, os.Getpid(), p.sockets.Fd()))
	client := goplugin.NewClient(&goplugin.ClientConfig{
		HandshakeConfig:  handshake,
		Plugins:          goplugin.PluginSet{serviceName: bridge{}},
		Cmd:              cmd,
		SkipHostEnv:      true,
		GRPCDialOptions:  dialOptions,
		AllowedProtocols: []goplugin.Protocol{goplugin.ProtocolGRPC},
		Logger:           hclog.NewNullLogger(),
		Stderr:           os.Stderr,
		SyncStderr:       os.Stderr,
	})
	protocol, err := client.Client()
	var conn any
	if err == nil {
		conn, err = protocol.Dispense(serviceName)
	}
	if err != nil {
		client.Kill()
		ours.Close()
		return nil, err
	}
	return &run{client: client, lifeline: ours, route: route{conn: conn.(*grpc.ClientConn)}}, nil
}

// connection is what the generated clients call through.
type connection struct{ process *Process }

func (c connection) Invoke(ctx context.Context, method string, request, reply any, options ...grpc.CallOption) error {
	defer func(began time.Time) { slog.Debug("plugin call", "method", method, "took", time.Since(began)) }(time.Now())
	for retried := false; ; retried = true {
		current, err := c.process.current()
		if err != nil {
			return err
		}
		err = current.invoke(ctx, method, request, reply, options)
		if err != nil && ctx.Err() != nil {
			return context.Cause(ctx)
		}
		if retried || !current.diedOf(err) {
			return fromStatus(err)
		}
	}
}

func (c connection) NewStream(ctx context.Context, desc *grpc.StreamDesc, method string, options ...grpc.CallOption) (grpc.ClientStream, error) {
	current, err := c.process.current()
	if err != nil {
		return nil, err
	}
	return current.conn.NewStream(ctx, desc, method, options...)
}

func mayBeCutOff(err error) bool {
	code := status.Code(err)
	return code == codes.Unavailable || code == codes.Canceled
}

// diedOf tells a plugin's death from its own answer that it is unavailable.
func (r *run) diedOf(err error) bool {
	if !mayBeCutOff(err) {
		return false
	}
	for began := time.Now(); !r.client.Exited(); time.Sleep(5 * time.Millisecond) {
		if time.Since(began) > exitNotice {
			return false
		}
	}
	return true
}
