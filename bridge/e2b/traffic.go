package e2b

import (
	"cmp"
	"context"
	"crypto/tls"
	"maps"
	"net/http"
	"sync"
	"time"

	"github.com/forkd/forkd/bridge/server"
	"github.com/forkd/forkd/core/errdefs"
	"github.com/forkd/forkd/core/sandbox"
	"github.com/forkd/forkd/core/tenant/audit"
)

const (
	idHeader, portHeader = "E2b-Sandbox-Id", "E2b-Sandbox-Port"
	// The ports on which E2B's guests have their daemon and their interpreter. Here the bridge answers for both.
	envdPort, interpreterPort = "49983", "49999"
	filesPath                 = "/files"
	defaultUser               = "user"
)

func (b *Bridge) isSite(r *http.Request) bool {
	port, _ := b.Site(r)
	return port != ""
}

func hasSignature(r *http.Request) bool {
	return r.URL.Path == filesPath && r.URL.Query().Has("signature")
}

func (b *Bridge) isForSandbox(r *http.Request) bool {
	port, _ := b.Site(r)
	return r.Header.Get(idHeader) != "" || port == envdPort || port == interpreterPort ||
		(port != "" && r.Header.Get(trafficHeader) != "") || (port == "" && r.URL.Path == filesPath)
}

// target is the sandbox that a request is for, as it was when that came.
type target struct {
	sandbox.Record
	connection *http.ResponseController
}

type targetKey struct{}

func targetOf(ctx context.Context) target { return ctx.Value(targetKey{}).(target) }

// key files a context or a watcher under its sandbox.
func (t target) key(id string) string { return t.ID + "/" + id }

// userOr gives the user that a request names, or else the image's, or else E2B's.
func (t target) userOr(named string) string { return cmp.Or(named, t.User, defaultUser) }

// env is what E2B tells every program.
func (t target) env(own map[string]string) map[string]string {
	env := map[string]string{"E2B_SANDBOX": "true", "E2B_SANDBOX_ID": t.ID, "E2B_TEMPLATE_ID": t.SnapshotTag}
	maps.Copy(env, own)
	return env
}

func (b *Bridge) serveSandbox(w http.ResponseWriter, r *http.Request) {
	port, id := b.Site(r)
	port, id = cmp.Or(port, r.Header.Get(portHeader), envdPort), cmp.Or(id, r.Header.Get(idHeader))
	id, tokenID, err := b.prove(r, port, id)
	if err != nil {
		reject(w, r, err, err.Error())
		return
	}
	known, leave, err := b.AuthenticateID(w, r, tokenID)
	if err != nil {
		reject(w, r, err, "the API key that this sandbox's token came from was revoked: connect again")
		return
	}
	defer leave()
	audit.Of(r.Context()).Object = map[string]string{"id": id}
	record, err := b.reach(known.Context(), id)
	if err != nil {
		WriteError(w, r, err)
		return
	}
	switch r = known.WithContext(context.WithValue(known.Context(), targetKey{}, target{record, http.NewResponseController(w)})); port {
	case envdPort:
		b.envd.dispatch(w, r)
	case interpreterPort:
		b.interpreter.dispatch(w, r)
	default:
		b.proxy(w, r, id, port)
	}
}

// prove returns the sandbox and the API token that a request has a right from. The traffic token does not open the guest's daemon.
func (b *Bridge) prove(r *http.Request, port, id string) (sandboxID, tokenID string, err error) {
	if tokenID, ok := b.signedBy(r, accessHeader, id); ok {
		return id, tokenID, nil
	} else if port == envdPort && hasSignature(r) {
		return b.findSigner(r, id, b.ownSandboxes())
	} else if port == envdPort {
		return "", "", errdefs.Unauthorized.Errorf("%s is missing, or is not this sandbox's", accessHeader)
	} else if tokenID, ok := b.signedBy(r, trafficHeader, id); ok {
		return id, tokenID, nil
	}
	return "", "", errdefs.Forbidden.Errorf("no port is public here: send the sandbox's traffic_access_token in the header %s", trafficHeader)
}

// reach wakes a sandbox only if it is one that traffic should.
func (b *Bridge) reach(ctx context.Context, id string) (sandbox.Record, error) {
	record, err := b.Engine.Sandboxes.Record(ctx, id)
	if err == nil && record.State == sandbox.Paused && record.Lifecycle.WakeOnTraffic {
		err = wake(ctx, b.Engine.Sandboxes, record, false)
	} else if err == nil && record.State != sandbox.Running {
		err = errdefs.Conflict.Errorf("sandbox %s is %s", id, record.State)
	}
	if err != nil {
		return record, statusError{http.StatusBadGateway, err}
	}
	return record, nil
}

// Reset is for HTTP/1, where the SDKs take an orderly close for a fault in the protocol.
func Reset(connection *http.ResponseController) {
	conn, _, err := connection.Hijack()
	if err != nil {
		return
	} else if secure, ok := conn.(*tls.Conn); ok {
		conn = secure.NetConn()
	}
	if tcp, ok := conn.(interface{ SetLinger(int) error }); ok {
		_ = tcp.SetLinger(0)
	}
	_ = conn.Close()
}

func (b *Bridge) proxy(w http.ResponseWriter, r *http.Request, id, number string) {
	audit.Of(r.Context()).Route = "/{path...}"
	port, err := server.ParsePort("the port", number)
	if err != nil {
		WriteError(w, r, err)
		return
	}
	server.Proxy{
		Ports: b.Engine.Ports, Sandbox: id, Port: port,
		EditRequest: func(out *http.Request) {
			out.Header.Del(accessHeader)
			out.Header.Del(trafficHeader)
		},
		EditReply: func(reply http.Header) {
			if !b.isSite(r) {
				server.Confine(reply)
			}
		},
		Fail: func(err error, _ bool) { WriteError(w, r, statusError{http.StatusBadGateway, err}) },
	}.ServeHTTP(w, r)
}

// keepAlive calls send at each interval until stop returns.
func keepAlive(interval time.Duration, send func()) (stop func()) {
	stopping := make(chan struct{})
	go func() {
		for ticks := time.Tick(interval); ; {
			select {
			case <-ticks:
				send()
			case <-stopping:
				return
			}
		}
	}()
	return sync.OnceFunc(func() { stopping <- struct{}{} })
}
