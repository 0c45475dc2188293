package inspect

import (
	"bytes"
	"io"

	"golang.org/x/net/http2"
	"golang.org/x/net/http2/hpack"
)

const (
	// http2Line is the first line of HTTP/2 without TLS, as gRPC sends it.
	http2Line       = "PRI * HTTP/2.0"
	frameHeaderSize = 9
)

// followHTTP2 checks the headers of each stream, to the end of the connection.
func (c *Conn) followHTTP2() error {
	rest := http2.ClientPreface[len(http2Line):]
	if _, err := io.CopyN(io.Discard, c.holding(), int64(len(rest))); err != nil || c.held.String() != rest {
		return errUnreadable
	}
	table := hpack.NewDecoder(4096, nil)
	table.SetAllowedMaxDynamicTableSize(maxHeld)
	for lastStream := uint32(0); ; {
		if err := c.release(); err != nil {
			return err
		}
		start, err := c.guest.Peek(frameHeaderSize)
		if err != nil {
			return err
		}
		header, _ := http2.ReadFrameHeader(bytes.NewReader(start))
		if header.Type == http2.FrameHeaders {
			err = c.holdHeaders(table, header.StreamID > lastStream)
			lastStream = max(lastStream, header.StreamID)
		} else {
			_, err = io.CopyN(c.server, c.guest, frameHeaderSize+int64(header.Length))
		}
		if err != nil {
			return err
		}
	}
}

// holdHeaders reads the headers that open a stream, or else its trailers.
func (c *Conn) holdHeaders(table *hpack.Decoder, opensStream bool) error {
	framer := http2.NewFramer(nil, c.holding())
	framer.SetMaxReadFrameSize(maxHeld)
	framer.ReadMetaHeaders, framer.MaxHeaderListSize = table, maxHeld
	frame, err := framer.ReadFrame()
	headers, ok := frame.(*http2.MetaHeadersFrame)
	if err != nil || !ok || headers.Truncated {
		return errUnreadable
	}
	var hosts []string
	for _, field := range headers.Fields {
		if field.Name == ":authority" || field.Name == "host" {
			hosts = append(hosts, field.Value)
		}
	}
	if len(hosts) == 0 && !opensStream {
		return nil
	}
	return c.permitHosts(hosts)
}
