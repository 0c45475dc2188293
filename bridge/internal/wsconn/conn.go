// Package wsconn makes a websocket safe for several writers, at either end.
//
// Nothing here times out, since a reader may be slow for as long as it likes.
// TCP keepalive finds a peer that has vanished.
package wsconn

import (
	"context"
	"sync"
	"time"

	"github.com/gorilla/websocket"
)

// pingInterval keeps proxies from dropping a quiet connection.
const pingInterval = 20 * time.Second

// Conn has one reader and any number of writers.
type Conn struct {
	*websocket.Conn
	writing sync.Mutex
	// Broken ends when the connection is closed or a ping fails, which nobody need be reading to learn.
	Broken context.Context
	stop   func()
}

// New takes over a connection.
func New(socket *websocket.Conn) *Conn {
	broken, stop := context.WithCancel(context.Background())
	pings := make(chan string, 1)
	// The library's own answers have a deadline, and missing it would ruin the connection.
	socket.SetPingHandler(func(data string) error {
		select {
		case <-pings: // answering the newest answers all
		default:
		}
		pings <- data
		return nil
	})
	go func() {
		for ticks := time.Tick(pingInterval); ; {
			select {
			case <-broken.Done():
				return
			case data := <-pings:
				_ = socket.WriteControl(websocket.PongMessage, []byte(data), time.Time{})
			case <-ticks:
				if err := socket.WriteControl(websocket.PingMessage, nil, time.Time{}); err != nil {
					stop()
				}
			}
		}
	}()
	return &Conn{Conn: socket, Broken: broken, stop: stop}
}

// Close sends nothing.
func (c *Conn) Close() error {
	c.stop()
	return c.Conn.Close()
}

// SendJSON sends a text message.
func (c *Conn) SendJSON(message any) error {
	c.writing.Lock()
	defer c.writing.Unlock()
	return c.WriteJSON(message)
}

// SendBinary sends the parts as one message.
func (c *Conn) SendBinary(parts ...[]byte) error {
	c.writing.Lock()
	defer c.writing.Unlock()
	message, err := c.NextWriter(websocket.BinaryMessage)
	if err != nil {
		return err
	}
	for _, part := range parts {
		if _, err := message.Write(part); err != nil {
			return err
		}
	}
	return message.Close()
}

// SendClose asks the peer to hang up once it has read what was sent.
func (c *Conn) SendClose() {
	_ = c.WriteControl(websocket.CloseMessage, websocket.FormatCloseMessage(websocket.CloseNormalClosure, ""), time.Time{})
}
