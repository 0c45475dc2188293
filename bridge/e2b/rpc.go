package e2b

import (
	"context"
	"encoding/json"
	"errors"
	"math"
	"net/http"
	"strconv"
	"strings"
	"sync"
	"sync/atomic"
	"time"

	"connectrpc.com/connect"

	"github.com/forkd/forkd/core/errdefs"
	"github.com/forkd/forkd/core/sandbox"
	"github.com/forkd/forkd/core/tenant/audit"
)

const usualKeepAlive = 90

// jsonCodec lets plain structs be Connect's messages. The SDKs send only JSON.
type jsonCodec string

func (c jsonCodec) Name() string                        { return string(c) }
func (jsonCodec) Marshal(value any) ([]byte, error)     { return json.Marshal(value) }
func (jsonCodec) Unmarshal(text []byte, into any) error { return json.Unmarshal(text, into) }

var connectCodes = map[errdefs.Class]connect.Code{
	errdefs.Invalid: connect.CodeInvalidArgument, errdefs.Unsupported: connect.CodeUnimplemented,
	errdefs.Unauthorized: connect.CodeUnauthenticated, errdefs.Forbidden: connect.CodePermissionDenied,
	errdefs.NotFound: connect.CodeNotFound, errdefs.Conflict: connect.CodeFailedPrecondition, errdefs.RolledBack: connect.CodeAborted,
	errdefs.TooLarge: connect.CodeOutOfRange, errdefs.OverQuota: connect.CodeResourceExhausted,
	errdefs.Unavailable: connect.CodeUnavailable, errdefs.Internal: connect.CodeInternal, errdefs.DiskFull: connect.CodeInternal,
}

// asE2BSeesIt gives an unknown user the class that E2B does.
func asE2BSeesIt(err error) error {
	if err != nil && strings.HasPrefix(err.Error(), "the guest has no user") {
		return errdefs.Unauthorized.Errorf("%s", err.Error())
	}
	return err
}

func toConnect(ctx context.Context, err error) error {
	if err == nil || errors.As(err, new(*connect.Error)) {
		return err
	} else if errors.Is(ctx.Err(), context.DeadlineExceeded) {
		return connect.NewError(connect.CodeDeadlineExceeded, err)
	}
	return connect.NewError(connectCodes[errdefs.ClassOf(asE2BSeesIt(err))], err)
}

// call is a request to the guest's daemon.
type call struct {
	target
	user   string
	header http.Header
}

func callOf(ctx context.Context, header http.Header) call {
	// It only names the user, and is no credential.
	user, _, _ := (&http.Request{Header: header}).BasicAuth()
	return call{targetOf(ctx), targetOf(ctx).userOr(user), header}
}

func (g *guestServer) rpcOptions() connect.HandlerOption {
	return connect.WithHandlerOptions(
		connect.WithCodec(jsonCodec("json")), connect.WithCodec(jsonCodec("json; charset=utf-8")),
		connect.WithReadMaxBytes(int(g.Engine.Config.Limits.RequestBytes)), connect.WithCompressMinBytes(math.MaxInt32),
	)
}

func unary[In, Out any](g *guestServer, procedure string, handle func(context.Context, call, In) (Out, error)) {
	g.envd.Handle("POST "+procedure, connect.NewUnaryHandler(procedure, func(ctx context.Context, request *connect.Request[In]) (*connect.Response[Out], error) {
		out, err := handle(ctx, callOf(ctx, request.Header()), *request.Msg)
		if err != nil {
			return nil, toConnect(ctx, err)
		}
		return connect.NewResponse(&out), nil
	}, g.rpcOptions()))
}

// event is a message of a stream.
type event = map[string]any

// streaming adds a procedure whose reply is events. Once it has begun, idle is sent as often as the client asks.
func streaming[In any](g *guestServer, procedure string, idle event, handle func(context.Context, call, In, func(event) error) error) {
	g.envd.Handle("POST "+procedure, connect.NewServerStreamHandler(procedure, func(ctx context.Context, request *connect.Request[In], stream *connect.ServerStream[event]) error {
		var sending sync.Mutex
		var begun atomic.Bool
		send := func(message event) error {
			sending.Lock()
			defer sending.Unlock()
			begun.Store(true)
			return stream.Send(&message)
		}
		seconds, err := strconv.ParseUint(request.Header().Get("Keepalive-Ping-Interval"), 10, 16)
		if err != nil || seconds == 0 {
			seconds = usualKeepAlive
		}
		stop := keepAlive(time.Duration(seconds)*time.Second, func() {
			if begun.Load() {
				_ = send(idle) // a client that is gone ends ctx
			}
		})
		defer stop()
		err = handle(ctx, callOf(ctx, request.Header()), *request.Msg, send)
		if stop(); begun.Load() {
			g.breakIfDead(ctx, err)
		}
		return toConnect(ctx, err)
	}, g.rpcOptions()))
}

// breakIfDead ends a stream without its closing, which is how the SDKs learn that its sandbox is gone.
// They then ask for its health, so that must have changed first.
func (g *guestServer) breakIfDead(ctx context.Context, failure error) {
	if failure == nil || ctx.Err() != nil || errors.Is(failure, errdefs.Invalid) {
		return
	}
	if status, err := g.Engine.Local.Settled(ctx, targetOf(ctx).ID); err != nil || status.State == sandbox.Failed {
		Reset(targetOf(ctx).connection)
		audit.Of(ctx).Status = http.StatusBadGateway
		panic(http.ErrAbortHandler) // which resets a stream of HTTP/2
	}
}
