package intercept

import (
	"bytes"
	"compress/flate"
	"compress/gzip"
	"compress/zlib"
	"encoding/binary"
	"fmt"
	"io"
	"net/http"
	"strings"
	"testing"

	"github.com/andybalholm/brotli"
	"github.com/gorilla/websocket"
	"github.com/klauspost/compress/zstd"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
)

type compressor interface {
	io.WriteCloser
	Flush() error
}

func gzipped(text string) []byte {
	var packed bytes.Buffer
	w := gzip.NewWriter(&packed)
	fmt.Fprint(w, text)
	w.Close()
	return packed.Bytes()
}

// The server goes on only when the guest has the first event, so this ends only if that is not held back.
func TestACompressedStreamIsMaskedAndPrompt(t *testing.T) {
	for name, open := range map[string]func(io.Writer) compressor{
		"gzip":         func(w io.Writer) compressor { return gzip.NewWriter(w) },
		"Deflate":      func(w io.Writer) compressor { return zlib.NewWriter(w) },
		"deflate bare": func(w io.Writer) compressor { c, _ := flate.NewWriter(w, 1); return c },
		"br":           func(w io.Writer) compressor { return brotli.NewWriter(w) },
		"zstd":         func(w io.Writer) compressor { c, _ := zstd.NewWriter(w); return c },
	} {
		proceed := make(chan struct{})
		r := rigFor(t, func(w http.ResponseWriter, _ *http.Request) {
			w.Header().Set("Content-Encoding", strings.Fields(name)[0])
			w.Header().Set("Trailer", "X-Last")
			c := open(w)
			fmt.Fprint(c, "data: 1\n\n", value[:7])
			_, _ = c.Flush(), http.NewResponseController(w).Flush()
			<-proceed
			fmt.Fprint(c, value[7:])
			c.Close()
			w.Header().Set("X-Last", value)
		})
		reply, err := r.client.Do(r.request("GET", "https://api.test/", nil))
		require.NoError(t, err, name)
		_, err = io.CopyN(io.Discard, reply.Body, int64(len("data: 1\n\n")))
		close(proceed)
		require.NoError(t, err, name)
		rest, err := io.ReadAll(reply.Body)
		require.NoError(t, err, name)
		reply.Body.Close()
		assert.Equal(t, []string{stars(value), "", placeholder}, []string{string(rest), reply.Header.Get("Content-Encoding"), reply.Trailer.Get("X-Last")}, name)
	}
}

func TestWhatCannotBeDecodedDoesNotPass(t *testing.T) {
	message := func(flags byte, payload []byte) string {
		return string(append(binary.BigEndian.AppendUint32([]byte{flags}, uint32(len(payload))), payload...))
	}
	const failed = "failed"
	for _, c := range []struct{ method, field, coding, sent, want string }{
		{"GET", "Content-Encoding", "gzip, identity, gzip", string(gzipped(string(gzipped(value)))), stars(value)},
		{"HEAD", "Content-Encoding", "br", "", ""},
		{"GET", "Content-Encoding", "compress", value, "forkd: api.test answered, but " + errUnknownCoding.Error() + "\n"},
		{"GET", "Content-Encoding", "gzip", value, failed},
		{"GET", "Content-Encoding", "gzip", string(gzipped(value))[:25], failed},
		{"GET", "Grpc-Encoding", "gzip", message(1, gzipped(value)) + message(0, []byte(value)), strings.Repeat(message(0, []byte(stars(value))), 2)},
		{"GET", "Grpc-Encoding", "gzip", message(1, gzipped(strings.Repeat("x", maxMessage+1))), failed},
	} {
		r := rigFor(t, func(w http.ResponseWriter, _ *http.Request) {
			w.Header().Set(c.field, c.coding)
			fmt.Fprint(w, c.sent)
		})
		var got []byte
		reply, err := r.client.Do(r.request(c.method, "https://api.test/", nil))
		if err == nil {
			got, err = io.ReadAll(reply.Body)
			reply.Body.Close()
		}
		if err != nil {
			got = append(got, failed...)
		}
		assert.Equal(t, c.want, string(got), c.coding)
	}
}

func TestWebsocketMessagesAreMasked(t *testing.T) {
	// The value straddles the pieces in which a long frame is read.
	long := strings.Repeat("x", maxFramePiece-5)
	r := rigFor(t, func(w http.ResponseWriter, request *http.Request) {
		conn, err := (&websocket.Upgrader{EnableCompression: true}).Upgrade(w, request, nil)
		if err != nil {
			return
		}
		defer conn.Close()
		_, asked, _ := conn.ReadMessage()
		_ = conn.WriteMessage(websocket.TextMessage, asked)
		for _, frame := range [][]byte{
			newFrame(websocket.TextMessage, []byte(value[:6])), newFrame(finalBit|websocket.PingMessage, []byte(value)), newFrame(finalBit, []byte(value[6:])),
			newFrame(finalBit|websocket.BinaryMessage, []byte(long+value+long)),
			newFrame(finalBit|reservedBits|websocket.TextMessage, nil),
		} {
			_, _ = conn.NetConn().Write(frame)
		}
		_, _, _ = conn.ReadMessage()
	})
	dialer := websocket.Dialer{TLSClientConfig: r.guestTLS, NetDialContext: r.client.Transport.(*http.Transport).DialContext, EnableCompression: true}
	conn, reply, err := dialer.Dial("wss://api.test/", nil)
	require.NoError(t, err)
	defer reply.Body.Close()
	defer conn.Close()
	var ping string
	conn.SetPingHandler(func(text string) error { ping = text; return nil })
	require.NoError(t, conn.WriteMessage(websocket.TextMessage, []byte("yes")))
	for _, want := range []string{"yes", stars(value), long + stars(value) + long} {
		_, got, err := conn.ReadMessage()
		require.NoError(t, err)
		require.True(t, want == string(got), "%.40s", got)
	}
	assert.Equal(t, stars(value), ping)
	_, _, err = conn.ReadMessage()
	assert.True(t, websocket.IsCloseError(err, websocket.CloseAbnormalClosure), err)
}

func TestAnotherUpgradeIsMasked(t *testing.T) {
	r := rigFor(t, func(w http.ResponseWriter, _ *http.Request) {
		conn, _, _ := http.NewResponseController(w).Hijack()
		defer conn.Close()
		fmt.Fprintf(conn, "HTTP/1.1 101 %s\r\nConnection: Upgrade\r\nUpgrade: tcp\r\n\r\n%[1]s", value)
	})
	conn := r.dialTLS("api.test")
	fmt.Fprint(conn, "GET / HTTP/1.1\r\nHost: api.test\r\nConnection: Upgrade\r\nUpgrade: tcp\r\n\r\n")
	got, _ := io.ReadAll(conn)
	assert.Regexp(t, `(?s)^HTTP/1.1 101 Switching Protocols\r\n.*\r\n\r\n\*{17}$`, string(got))
}
