package intercept

import (
	"io"
	"net/http"
	"slices"
	"strings"
)

// keepReadable asks for nothing in which an echo could not be found.
func keepReadable(header http.Header) {
	header.Del("Sec-Websocket-Extensions")
	if strings.EqualFold(header.Get("Upgrade"), "h2c") {
		header.Del("Upgrade")
		header.Del("Connection")
	}
}

// hideInReply changes a reply in place. After an error, none of it may reach the guest.
func (s *swap) hideInReply(reply *http.Response) error {
	original := reply.Body
	if tunnel, ok := original.(io.ReadWriteCloser); ok && reply.StatusCode == http.StatusSwitchingProtocols {
		masked := newMask(s.disguises).maskBytes(tunnel, false)
		if reply.Header["Sec-Websocket-Accept"] != nil {
			masked = maskFrames(tunnel, s.disguises)
		}
		reply.Status, reply.Body = "", upgraded{masked, tunnel}
	} else {
		isDocument := reply.ContentLength >= 0
		plain, err := decode(reply)
		if err != nil {
			return err
		}
		// A decoder may stop short of the end, which brings the trailers.
		masked := newMask(s.disguises).maskBytes(io.MultiReader(plain, drain(original)), isDocument)
		reply.Body = body{masked, func() error {
			// This is when a reverse proxy takes the trailers.
			defer func() { s.hideInHeader(reply.Trailer) }()
			return original.Close()
		}}
	}
	s.hideInHeader(reply.Header)
	s.hideInHeader(reply.Trailer)
	return nil
}

func drain(r io.Reader) io.Reader {
	return readerFunc(func([]byte) (int, error) {
		_, _ = io.CopyN(io.Discard, r, maskChunk)
		return 0, io.EOF
	})
}

type body struct {
	io.Reader
	close func() error
}

func (b body) Close() error { return b.close() }

type upgraded struct {
	io.Reader
	io.WriteCloser
}

// CloseWrite passes on the guest's end of sending.
func (u upgraded) CloseWrite() error {
	if half, ok := u.WriteCloser.(interface{ CloseWrite() error }); ok {
		return half.CloseWrite()
	}
	return http.ErrNotSupported
}

// hideInHeader changes a reply's header in place. It drops a field whose name holds a value.
func (s *swap) hideInHeader(header http.Header) {
	for name, values := range header {
		if name == "Content-Length" {
			continue
		}
		lower := strings.ToLower(name)
		if slices.ContainsFunc(s.disguises, func(d disguise) bool {
			return minHiddenInBody <= len(d.hidden) && len(d.hidden) <= len(name) && strings.Contains(lower, strings.ToLower(d.hidden))
		}) {
			delete(header, name)
		}
		for i, value := range values {
			var pairs []string
			for _, d := range s.disguises {
				if len(d.hidden) >= minHiddenInHeader && strings.Contains(value, d.hidden) {
					pairs = append(pairs, d.hidden, d.shown)
				}
			}
			if pairs != nil {
				values[i] = strings.NewReplacer(pairs...).Replace(value)
			}
		}
	}
}
