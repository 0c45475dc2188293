// Package inspect reads which hosts a guest asks for on a TCP connection, in TLS
// and in HTTP, and passes a request on only once its host is permitted.
package inspect

import (
	"bufio"
	"bytes"
	"errors"
	"io"
)

// maxHeld bounds a ClientHello, and the headers of a request.
const maxHeld = 64 << 10

var errRefused = errors.New("the host is not permitted")

// errUnreadable is for TLS or HTTP in which a server might find another host than we do.
var errUnreadable = errors.New("the request is malformed")

// Rules are those of one connection.
type Rules struct {
	// Permit is asked about each host. The name is empty if the guest gave none that can be read.
	Permit func(name string) bool
	// DefaultHost, if set, is added to an HTTP request that has no Host.
	DefaultHost string
	// WebPort makes an unknown protocol count as a request without a name, unless it is SSH or the server spoke first.
	WebPort bool
}

// Conn inspects one connection. Upload and Download must run at the same time.
type Conn struct {
	rules  Rules
	guest  *bufio.Reader
	server io.Writer
	// held is what has been read from the guest and not yet sent.
	held bytes.Buffer
	replies
}

// New returns a Conn that has read nothing yet.
func New(rules Rules) *Conn { return &Conn{rules: rules, replies: replies{ended: make(chan struct{})}} }

// Upload copies what the guest sends, up to its end or to the first request that is refused.
func (c *Conn) Upload(server io.Writer, guest io.Reader) error {
	c.guest, c.server = bufio.NewReader(guest), server
	err := c.follow()
	c.unwatched.Store(true)
	if errors.Is(err, errUnreadable) {
		err = c.permit("")
	}
	if err == nil {
		err = c.release()
	}
	if err == nil {
		_, err = c.guest.WriteTo(server)
	}
	return ignoreEOF(err)
}

// follow returns nil when the rest of the connection can name no further host.
func (c *Conn) follow() error {
	for first, mayChange := true, true; ; first = false {
		if mayChange && c.atTLS() {
			return c.followTLS()
		}
		line, isHTTP, err := c.passFirstLine()
		switch {
		case err != nil:
			return err
		case !isHTTP && (!mayChange || first && c.rules.WebPort && !c.serverSpoke.Load() && !bytes.HasPrefix(line, []byte("SSH-"))):
			return errUnreadable
		case !isHTTP:
			return nil
		case string(line) == http2Line:
			return c.followHTTP2()
		}
		// What follows an upgrade is inspected like a new connection, since it may be TLS or HTTP/2.
		if mayChange, err = c.passRequest(string(line)); err != nil {
			return err
		}
	}
}

func (c *Conn) permit(name string) error {
	if !c.rules.Permit(name) {
		return errRefused
	}
	return nil
}

// holding reads from the guest into held, until that is full.
func (c *Conn) holding() io.Reader {
	return io.TeeReader(io.LimitReader(c.guest, int64(maxHeld-c.held.Len())), &c.held)
}

func (c *Conn) release() error {
	_, err := c.held.WriteTo(c.server)
	return err
}

func ignoreEOF(err error) error {
	if errors.Is(err, io.EOF) {
		return nil
	}
	return err
}
