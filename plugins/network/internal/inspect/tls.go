package inspect

import (
	"bytes"
	"crypto/sha256"
	"crypto/tls"
	"encoding/binary"
	"errors"
	"io"
	"net"
)

const (
	alertRecord, handshakeRecord = 0x15, 0x16
	recordHeaderSize             = 5
	// serverRandomOffset is where a ServerHello's record has its random bytes.
	serverRandomOffset = 11
)

// retryRandom marks a ServerHello as a HelloRetryRequest (RFC 8446, 4.1.3).
var retryRandom = sha256.Sum256([]byte("HelloRetryRequest"))

// atTLS also knows the odd beginnings that some servers accept: a warning, or a wrong version.
func (c *Conn) atTLS() bool {
	if first, err := c.guest.Peek(1); err != nil || first[0] != alertRecord && first[0] != handshakeRecord {
		return false
	}
	start, err := c.guest.Peek(recordHeaderSize + 1)
	return err == nil && (start[1] == 3 || start[1] < 0x10 && start[recordHeaderSize] == 1)
}

// followTLS checks the ClientHello, and the second one if the server asks for it.
func (c *Conn) followTLS() error {
	serverHello := c.expect(serverRandomOffset + len(retryRandom))
	if err := c.passHello(); err != nil {
		return err
	}
	if !bytes.HasSuffix(serverHello(), retryRandom[:]) {
		return nil
	}
	for {
		header, err := c.guest.Peek(recordHeaderSize)
		if err != nil {
			return err
		}
		if header[0] == handshakeRecord {
			return c.passHello()
		}
		if _, err := io.CopyN(c.server, c.guest, recordHeaderSize+int64(binary.BigEndian.Uint16(header[3:]))); err != nil {
			return err
		}
	}
}

func (c *Conn) passHello() error {
	// One byte at a time, so that nothing after the hello is released with it.
	hello := ReadHello(byteByByte{c.holding()})
	if hello == nil {
		return errUnreadable
	}
	if err := c.permit(hello.ServerName); err != nil {
		return err
	}
	return c.release()
}

type byteByByte struct{ io.Reader }

func (r byteByByte) Read(p []byte) (int, error) { return r.Reader.Read(p[:min(1, len(p))]) }

// ReadHello has crypto/tls parse a ClientHello, in a handshake that can send nothing. It returns nil if there is none.
func ReadHello(source io.Reader) (hello *tls.ClientHelloInfo) {
	_ = tls.Server(readOnly{source: io.LimitReader(source, maxHeld)}, &tls.Config{
		GetConfigForClient: func(info *tls.ClientHelloInfo) (*tls.Config, error) {
			hello = info
			return nil, errors.ErrUnsupported
		},
	}).Handshake()
	return hello
}

// readOnly has the two methods that a handshake calls.
type readOnly struct {
	net.Conn
	source io.Reader
}

func (r readOnly) Read(p []byte) (int, error) { return r.source.Read(p) }
func (readOnly) Write([]byte) (int, error)    { return 0, errors.ErrUnsupported }
