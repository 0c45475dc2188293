package direct

import (
	"bufio"
	"context"
	"net"
	"strings"
	"sync"
	"time"

	"google.golang.org/grpc"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"
	"google.golang.org/protobuf/proto"
)

// Server is a grpc.ServiceRegistrar for one service's unary methods.
type Server struct {
	Interceptor grpc.UnaryServerInterceptor

	service  any
	handlers map[string]grpc.MethodHandler
}

// RegisterService comes before Serve.
func (s *Server) RegisterService(description *grpc.ServiceDesc, service any) {
	s.service, s.handlers = service, map[string]grpc.MethodHandler{}
	for _, method := range description.Methods {
		s.handlers["/"+description.ServiceName+"/"+method.MethodName] = method.Handler
	}
}

// Serve closes the listener when it fails, so that no client waits for it.
func (s *Server) Serve(listener net.Listener) {
	defer listener.Close()
	for {
		conn, err := listener.Accept()
		if err != nil {
			return
		}
		go s.serveConn(conn)
	}
}

func (s *Server) serveConn(conn net.Conn) {
	defer conn.Close()
	connected, hangUp := context.WithCancel(context.Background())
	defer hangUp()
	var cancels sync.Map
	workers := make(workers)
	defer close(workers)
	for from, to := bufio.NewReader(conn), (&writer{conn: conn}); ; {
		call := new(Call)
		if reading.UnmarshalFrom(from, call) != nil {
			return
		}
		if call.GetMethod() == "" {
			if cancel, running := cancels.Load(call.GetId()); running {
				cancel.(context.CancelFunc)()
			}
			continue
		}
		ctx, cancel := context.WithCancel(connected)
		cancels.Store(call.GetId(), cancel)
		workers.run(func() {
			defer cancels.Delete(call.GetId())
			defer cancel()
			if encoded, err := s.handle(ctx, call); ctx.Err() == nil {
				outcome := status.Convert(err)
				to.send(&Reply{Id: call.GetId(), Reply: encoded, Code: uint32(outcome.Code()), Message: strings.ToValidUTF8(outcome.Message(), "\uFFFD")}, true)
			}
		})
	}
}

// workers are goroutines that take one call after another, since a new one would have to grow its stack each time.
type workers chan func()

// workerLinger is how long one waits for its next call.
const workerLinger = 10 * time.Second

func (w workers) run(work func()) {
	select {
	case w <- work:
	default:
		go func() {
			for work != nil {
				work()
				select {
				case work = <-w:
				case <-time.After(workerLinger):
					return
				}
			}
		}()
	}
}

func (s *Server) handle(ctx context.Context, call *Call) ([]byte, error) {
	handler := s.handlers[call.GetMethod()]
	if handler == nil {
		return nil, status.Errorf(codes.Unimplemented, "unknown method %s", call.GetMethod())
	}
	reply, err := handler(s.service, ctx, func(request any) error { return proto.Unmarshal(call.GetRequest(), request.(proto.Message)) }, s.Interceptor)
	if err != nil {
		return nil, err
	}
	return proto.Marshal(reply.(proto.Message))
}
