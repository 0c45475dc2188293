package plugin

import (
	"bufio"
	"context"
	"errors"
	"fmt"
	"io"
	"net"
	"os"
	"os/exec"
	"path/filepath"
	"slices"
	"strings"
	"sync"
	"syscall"
	"time"

	"google.golang.org/grpc"
	"google.golang.org/grpc/credentials/insecure"
	"google.golang.org/grpc/metadata"
	"google.golang.org/protobuf/types/known/emptypb"

	"github.com/forkd/forkd/core/base/fsutil"
	"github.com/forkd/forkd/core/errdefs"
	"github.com/forkd/forkd/core/plugin/internal/direct"
)

const (
	helperVariable = "FORKD_PLUGIN_HELPER"
	// The helper serves the contract on one socket. On the other, a plugin's open connection keeps it alive.
	callSocket, presenceSocket = "helper.sock", "presence.sock"
	helperLog                  = "helper.log"
	helperGreeting             = "forkd helper %d pid %d\n"
	helperFarewell             = "farewell\n"
	helperTimeout              = time.Minute
)

// Detachable is a backend that serves running VMMs, and so must outlive the daemon.
type Detachable interface {
	// Retire is called when the last plugin has left. If no VMM needs the
	// backend, it cleans up and reports true, and the helper ends.
	Retire() bool
}

// ServeDetached is Serve for a backend that implements Detachable. The backend
// runs in a helper, a copy of this program in a session of its own, one for each
// data directory. The plugin starts it, also after it has died, and passes calls on to it.
func (k Kind[Server, Client]) ServeDetached(build func(Env) Server) {
	env := k.begin()
	if os.Getenv(helperVariable) != "" {
		backend := build(env)
		err := serveHelper(env.StateDir, any(backend).(Detachable), func(server grpc.ServiceRegistrar) { k.Register(server, backend) })
		fmt.Fprintln(os.Stderr, err)
		os.Exit(1)
	}
	syscall.CloseOnExec(lifelineFD)
	forwarder := &forwarder{dir: env.StateDir}
	// The interceptor answers every call, so the server behind it is never used.
	servePlugin(func(server grpc.ServiceRegistrar) { k.Register(server, k.Unimplemented) }, forwarder.intercept, forwarder.leave)
}

// HelperPid returns the process id of the helper that serves a plugin's state directory.
func HelperPid(ctx context.Context, stateDir string) (int, error) {
	conn, pid, err := greetHelper(ctx, stateDir)
	if err == nil {
		conn.Close()
	}
	return pid, err
}

func greetHelper(ctx context.Context, dir string) (conn *net.UnixConn, pid int, err error) {
	dialled, err := fsutil.DialUnix(ctx, filepath.Join(dir, presenceSocket))
	if err != nil {
		return nil, 0, err
	}
	conn = dialled.(*net.UnixConn)
	_ = conn.SetReadDeadline(time.Now().Add(helperTimeout))
	var version int
	if _, err = fmt.Fscanf(bufio.NewReader(conn), helperGreeting, &version, &pid); err == nil && version != ProtocolVersion {
		err = errdefs.Unsupported.Errorf("a helper of plugin protocol %d is running, and this forkd speaks %d: pause or kill its sandboxes", version, ProtocolVersion)
	}
	if err != nil {
		conn.Close()
		return nil, 0, err
	}
	return conn, pid, conn.SetReadDeadline(time.Time{})
}

// forwarder is the plugin's side.
type forwarder struct {
	dir string

	mu   sync.Mutex
	link *helperLink
}

type helperLink struct {
	calls    *grpc.ClientConn
	presence *net.UnixConn
	// gone is closed when the helper has hung up.
	gone chan struct{}
	// answered is set by then, if it said farewell first.
	answered bool
}

func (f *forwarder) intercept(ctx context.Context, request any, info *grpc.UnaryServerInfo, handle grpc.UnaryHandler) (any, error) {
	if !strings.HasPrefix(info.FullMethod, "/forkd.") {
		return handle(ctx, request) // go-plugin's own
	}
	for retried := false; ; retried = true {
		f.mu.Lock()
		link, err := f.connect()
		f.mu.Unlock()
		if err != nil {
			return nil, toStatus(err)
		}
		var header metadata.MD
		reply := &emptypb.Empty{} // it keeps the fields that it does not know, which is all of them
		err = link.calls.Invoke(ctx, info.FullMethod, request, reply, grpc.Header(&header))
		if retried || ctx.Err() != nil || !mayBeCutOff(err) {
			_ = grpc.SetHeader(ctx, metadata.MD{directHeader: header[directHeader]})
			return reply, err
		}
		select {
		case <-link.gone:
		case <-time.After(exitNotice):
			return nil, err
		}
	}
}

// connect needs the lock.
func (f *forwarder) connect() (*helperLink, error) {
	if f.link != nil {
		select {
		case <-f.link.gone:
			f.link.calls.Close()
			f.link = nil
		default:
			return f.link, nil
		}
	}
	presence, _, err := greetHelper(context.Background(), f.dir)
	if err != nil && !errors.Is(err, errdefs.Unsupported) && !errors.Is(err, os.ErrDeadlineExceeded) {
		if err = f.startHelper(); err == nil {
			presence, _, err = greetHelper(context.Background(), f.dir)
		}
	}
	if err != nil {
		return nil, fmt.Errorf("reaching the helper (its log is %s): %w", filepath.Join(f.dir, helperLog), err)
	}
	calls, err := dialHelper(f.dir)
	if err != nil {
		return nil, errors.Join(err, presence.Close())
	}
	link := &helperLink{calls: calls, presence: presence, gone: make(chan struct{})}
	go func() {
		farewell, _ := io.Copy(io.Discard, presence)
		link.answered = farewell > 0
		presence.Close()
		close(link.gone)
	}()
	f.link = link
	return link, nil
}

// dialHelper connects at the first call.
func dialHelper(dir string) (*grpc.ClientConn, error) {
	return grpc.NewClient("passthrough:helper", append(slices.Clip(dialOptions), grpc.WithTransportCredentials(insecure.NewCredentials()),
		grpc.WithDefaultCallOptions(grpc.MaxCallRecvMsgSize(direct.MaxMessage)),
		grpc.WithContextDialer(func(ctx context.Context, _ string) (net.Conn, error) {
			return fsutil.DialUnix(ctx, filepath.Join(dir, callSocket))
		}))...)
}

// startHelper hands it its sockets ready-made, as descriptors 3 and 4.
func (f *forwarder) startHelper() error {
	self, err := os.Executable()
	if err != nil {
		return err
	}
	log, err := os.OpenFile(filepath.Join(f.dir, helperLog), os.O_WRONLY|os.O_CREATE|os.O_APPEND, 0o600)
	if err != nil {
		return err
	}
	defer log.Close()
	cmd := exec.Command(self, os.Args[1:]...)
	cmd.Env, cmd.Dir, cmd.Stdout, cmd.Stderr = append(os.Environ(), helperVariable+"=1"), "/", log, log
	cmd.SysProcAttr = &syscall.SysProcAttr{Setsid: true}
	for _, name := range []string{callSocket, presenceSocket} {
		_ = os.Remove(filepath.Join(f.dir, name)) // a dead helper's
		socket, err := fsutil.ListenUnix(filepath.Join(f.dir, name))
		if err != nil {
			return err
		}
		defer socket.Close()
		cmd.ExtraFiles = append(cmd.ExtraFiles, socket)
	}
	if err := cmd.Start(); err != nil {
		return err
	}
	go func() { _ = cmd.Wait() }()
	return nil
}

// leave waits until the helper has either retired or decided to stay.
func (f *forwarder) leave() {
	f.mu.Lock() // for good: no call may start another helper
	if f.link == nil || !f.link.hangUp() {
		return
	}
	// Only another helper can clean up after a dead one.
	if link, err := f.connect(); err == nil {
		link.hangUp()
	}
}

// hangUp reports whether the helper died without an answer.
func (l *helperLink) hangUp() (died bool) {
	_ = l.presence.CloseWrite()
	select {
	case <-l.gone:
		return !l.answered
	case <-time.After(helperTimeout):
		return false
	}
}
