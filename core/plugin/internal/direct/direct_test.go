package direct

import (
	"context"
	"errors"
	"net"
	"strconv"
	"sync"
	"testing"
	"testing/synctest"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"google.golang.org/grpc"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"
	"google.golang.org/protobuf/types/known/wrapperspb"
)

// connect returns a function that calls answer through a client and a server.
func connect(t *testing.T, answer func(context.Context, string) (string, error)) (call func(context.Context, string, bool) (string, error), client *Client) {
	server := &Server{}
	server.RegisterService(&grpc.ServiceDesc{ServiceName: "s", Methods: []grpc.MethodDesc{{
		MethodName: "m",
		Handler: func(_ any, ctx context.Context, decode func(any) error, _ grpc.UnaryServerInterceptor) (any, error) { //nolint:revive // gRPC's order
			var request wrapperspb.StringValue
			assert.NoError(t, decode(&request))
			text, err := answer(ctx, request.GetValue())
			return wrapperspb.String(text), err
		},
	}}}, nil)
	ours, theirs := net.Pipe()
	go server.serveConn(theirs)
	client = NewClient(ours)
	t.Cleanup(client.Close)
	return func(ctx context.Context, text string, hurried bool) (string, error) {
		var reply wrapperspb.StringValue
		err := client.Invoke(ctx, "/s/m", wrapperspb.String(text), &reply, hurried)
		return reply.GetValue(), err
	}, client
}

func TestEachCallGetsItsOwnOutcome(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		call, client := connect(t, func(_ context.Context, text string) (string, error) {
			number, err := strconv.Atoi(text)
			if time.Sleep(time.Duration(100 - number)); err != nil {
				return "", status.Error(codes.NotFound, "not \xff")
			}
			return text, nil
		})
		var calls sync.WaitGroup
		for number := range 100 {
			calls.Go(func() {
				reply, err := call(t.Context(), strconv.Itoa(number), true)
				assert.NoError(t, err)
				assert.Equal(t, strconv.Itoa(number), reply)
			})
		}
		calls.Wait()
		_, err := call(t.Context(), "word", true)
		require.ErrorIs(t, err, status.Error(codes.NotFound, "not \uFFFD"))
		require.Equal(t, codes.Unimplemented, status.Code(client.Invoke(t.Context(), "/s/newer", &Call{}, &Reply{}, true)))
	})
}

func TestAnUnhurriedCallTravelsWithTheNextOrAfterItsPatience(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		call, _ := connect(t, func(context.Context, string) (string, error) { return "", nil })
		waited := func() time.Duration {
			began := time.Now()
			_, err := call(t.Context(), "", false)
			require.NoError(t, err)
			return time.Since(began)
		}
		require.Equal(t, Patience, waited())
		synctest.Wait() // for the end of that write, which would take the next call along
		time.AfterFunc(time.Millisecond, func() { _, _ = call(t.Context(), "", true) })
		require.Equal(t, time.Millisecond, waited())
	})
}

func TestTheServerLearnsThatACallerHasGone(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		ended := make(chan struct{})
		call, client := connect(t, func(ctx context.Context, _ string) (string, error) {
			<-ctx.Done()
			ended <- struct{}{}
			return "", errors.New("nobody hears this")
		})
		ctx, cancel := context.WithTimeout(t.Context(), time.Minute)
		defer cancel()
		_, err := call(ctx, "", true)
		require.ErrorIs(t, err, context.DeadlineExceeded)
		<-ended

		time.AfterFunc(time.Minute, client.Close)
		_, err = call(t.Context(), "", true)
		require.ErrorIs(t, err, ErrBroken)
		require.True(t, client.IsBroken())
		<-ended
	})
}
