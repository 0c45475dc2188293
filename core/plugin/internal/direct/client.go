package direct

import (
	"bufio"
	"context"
	"errors"
	"net"
	"sync"

	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"
	"google.golang.org/protobuf/encoding/protodelim"
	"google.golang.org/protobuf/proto"
)

// MaxMessage leaves room for the extents of a large, scattered guest.
const MaxMessage = 256 << 20

var reading = protodelim.UnmarshalOptions{MaxSize: MaxMessage}

// ErrBroken means that the connection ended before the reply came.
var ErrBroken = errors.New("the connection has ended")

// Client is safe for concurrent use.
type Client struct {
	writer writer
	broken chan struct{}

	mu      sync.Mutex
	lastID  uint64
	waiting map[uint64]chan *Reply
}

// NewClient owns conn from here on.
func NewClient(conn net.Conn) *Client {
	c := &Client{writer: writer{conn: conn}, broken: make(chan struct{}), waiting: map[uint64]chan *Reply{}}
	go c.receive(bufio.NewReader(conn))
	return c
}

func (c *Client) receive(from *bufio.Reader) {
	defer close(c.broken)
	defer c.Close()
	for {
		reply := new(Reply)
		if reading.UnmarshalFrom(from, reply) != nil {
			return
		}
		if waiter := c.take(reply.GetId()); waiter != nil {
			waiter <- reply
		}
	}
}

func (c *Client) take(id uint64) chan *Reply {
	c.mu.Lock()
	defer c.mu.Unlock()
	defer delete(c.waiting, id)
	return c.waiting[id]
}

// Close cancels the calls in flight.
func (c *Client) Close() { c.writer.conn.Close() }

// IsBroken reports whether every call would fail.
func (c *Client) IsBroken() bool {
	select {
	case <-c.broken:
		return true
	default:
		return false
	}
}

// Invoke returns the server's failure as a gRPC status.
func (c *Client) Invoke(ctx context.Context, method string, request, reply proto.Message, hurried bool) error {
	encoded, err := proto.Marshal(request)
	if err = errors.Join(err, ctx.Err()); err != nil {
		return err
	}
	answered := make(chan *Reply, 1)
	c.mu.Lock()
	c.lastID++
	id := c.lastID
	c.waiting[id] = answered
	c.mu.Unlock()
	defer c.take(id)
	c.writer.send(&Call{Id: id, Method: method, Request: encoded}, hurried)
	select {
	case answer := <-answered:
		if answer.GetCode() != uint32(codes.OK) {
			return status.Error(codes.Code(answer.GetCode()), answer.GetMessage())
		}
		return proto.Unmarshal(answer.GetReply(), reply)
	case <-ctx.Done():
		c.writer.send(&Call{Id: id}, hurried)
		return ctx.Err()
	case <-c.broken:
		return ErrBroken
	}
}
