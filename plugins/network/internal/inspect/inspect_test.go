package inspect

import (
	"bytes"
	"crypto/tls"
	"fmt"
	"io"
	"net"
	"slices"
	"strings"
	"testing"
	"testing/iotest"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"golang.org/x/net/http2"
	"golang.org/x/net/http2/hpack"
)

const (
	toA      = "GET / HTTP/1.1\r\nHost: a.test\r\n\r\n"
	toB      = "GET / HTTP/1.1\r\nHost: b.test\r\n\r\n"
	postA    = "POST / HTTP/1.1\r\nHost: a.test\r\n"
	upgradeA = "GET / HTTP/1.1\r\nHost: a.test\r\nUpgrade: websocket\r\n\r\n"
	switched = "HTTP/1.1 101 Switching Protocols\r\n\r\n"
	declined = "HTTP/1.1 200 OK\r\nContent-Length: 0\r\n\r\n"
	frame    = "\x81\x02hi"
)

// fakeServer notes what it gets, and gives its answer when one is first awaited.
type fakeServer struct {
	got    []byte
	conn   *Conn
	answer string
}

func (s *fakeServer) Write(data []byte) (int, error) {
	s.got = append(s.got, data...)
	if s.conn.awaited.Load() != nil {
		s.conn.watch([]byte(s.answer + strings.Repeat(" ", 64)))
		s.answer = ""
	}
	return len(data), nil
}

// upload returns what a server gets of a text, and which name was refused, in brackets.
func upload(rules Rules, guest io.Reader, answer string) (got, refused string) {
	permits := rules.Permit
	rules.Permit = func(name string) bool {
		if !permits(name) {
			refused = "[" + name + "]"
		}
		return refused == ""
	}
	server := &fakeServer{conn: New(rules), answer: answer}
	_ = server.conn.Upload(server, guest)
	return string(server.got), refused
}

func onlyA(name string) bool { return name == "a.test" }

func hello(name string) string {
	client, server := net.Pipe()
	defer server.Close()
	go func() { _ = tls.Client(client, &tls.Config{ServerName: name, InsecureSkipVerify: true}).Handshake() }()
	var record bytes.Buffer
	ReadHello(io.TeeReader(server, &record))
	return record.String()
}

func inSmallRecords(record string) (records string) {
	for piece := range slices.Chunk([]byte(record[recordHeaderSize:]), 7) {
		records += record[:3] + string([]byte{0, byte(len(piece))}) + string(piece)
	}
	return records
}

// streams opens one for each list of names and values, and ends it with a trailer.
func streams(lists ...[]string) string {
	var wire, block bytes.Buffer
	framer, encoder := http2.NewFramer(&wire, nil), hpack.NewEncoder(&block)
	_ = framer.WriteSettings()
	for i, list := range lists {
		id := uint32(2*i + 1)
		for _, fields := range [][]string{list, {"trailer", "x"}} {
			block.Reset()
			for pair := range slices.Chunk(fields, 2) {
				_ = encoder.WriteField(hpack.HeaderField{Name: pair[0], Value: pair[1]})
			}
			_ = framer.WriteHeaders(http2.HeadersFrameParam{StreamID: id, BlockFragment: block.Next(1)})
			_ = framer.WriteContinuation(id, true, block.Bytes())
			_ = framer.WriteData(id, false, []byte(toB))
		}
	}
	return http2.ClientPreface + wire.String()
}

func TestOnlyPermittedRequestsReachTheServer(t *testing.T) {
	helloA, helloB := hello("a.test"), hello("b.test")
	retry := strings.Repeat("\x00", serverRandomOffset) + string(retryRandom[:])
	const changeCipher, firstLine = "\x14\x03\x03\x00\x01\x01", "GET / HTTP/1.1"
	streamA, long := []string{":authority", "a.test:80"}, strings.Repeat("x", 2*maxHeld)
	for name, c := range map[string]struct{ passed, stopped, refused, answer string }{
		"TLS":                       {passed: helloA + "\x17anything"},
		"TLS in small records":      {passed: inSmallRecords(helloA)},
		"TLS, other name":           {"", helloB, "[b.test]", ""},
		"TLS, other in small":       {"", inSmallRecords(helloB), "[b.test]", ""},
		"TLS, other after warning":  {"", "\x15\x03\x01\x00\x02\x01\x5a" + helloB, "[b.test]", ""},
		"TLS, other, odd version":   {"", "\x16\x00\x00" + helloB[3:], "[b.test]", ""},
		"TLS, no name":              {"", hello(""), "[]", ""},
		"TLS, malformed":            {"", "\x16\x03\x01\x00\x04\x01\x00\x00\x00", "[]", ""},
		"TLS, retried":              {passed: helloA + changeCipher + helloA + "rest", answer: retry},
		"TLS, retried as other":     {helloA + changeCipher, helloB, "[b.test]", retry},
		"HTTP":                      {passed: toA + "\r\n" + "OPTIONS * HTTP/1.1\r\nhOsT:\ta.test:80 \r\n\r\n"},
		"HTTP, other name":          {firstLine, toB[len(firstLine):], "[b.test]", ""},
		"HTTP, other comes later":   {toA + firstLine, toB[len(firstLine):], "[b.test]", ""},
		"HTTP, other after blanks":  {"\r\n\n" + firstLine, toB[len(firstLine):], "[b.test]", ""},
		"HTTP, other in the URL":    {"GET http://b.test/ HTTP/1.1", toA[len(firstLine):], "[b.test]", ""},
		"HTTP, other beside a URL":  {"GET http://a.test/ HTTP/1.1", toB[len(firstLine):], "[b.test]", ""},
		"HTTP, two names":           {firstLine, "\r\nHost: a.test\r\nHost: b.test\r\n\r\n", "[b.test]", ""},
		"HTTP, tunnel to other":     {"CONNECT b.test:443 HTTP/1.1", toA[len(firstLine):], "[b.test]", ""},
		"HTTP, other in a tunnel":   {"CONNECT a.test:443 HTTP/1.1\r\n\r\n", helloB, "[b.test]", declined},
		"HTTP, no name":             {firstLine, "\r\n\r\n", "[]", ""},
		"HTTP, folded":              {firstLine, "\r\nHost: a.test\r\n Host: b.test\r\n\r\n", "[]", ""},
		"HTTP, bare CR":             {firstLine, "\r\nHost: a.test\r\nX: y\rHost: b.test\r\n\r\n", "[]", ""},
		"HTTP, odd spacing":         {"GET\t/  http/1.1", toB[len(firstLine):], "[]", ""},
		"HTTP 0.9":                  {"GET /", "\r\n", "[]", ""},
		"HTTP, huge header":         {firstLine, "\r\nHost: a.test\r\nX: " + long + "\r\n\r\n", "[]", ""},
		"HTTP, a body":              {passed: postA + fmt.Sprintf("Content-Length: %d\r\n\r\n", len(toB)) + toB + toA},
		"HTTP, two lengths":         {"POST / HTTP/1.1", "\r\nHost: a.test\r\nContent-Length: 5\r\nTransfer-Encoding: chunked\r\n\r\n", "[]", ""},
		"HTTP, other after chunks":  {postA + "Transfer-Encoding: chunked\r\n\r\n1\r\nx\r\n0\r\nSum: 1\r\n\r\n" + firstLine, toB[len(firstLine):], "[b.test]", ""},
		"HTTP, then something else": {toA, frame, "[]", ""},
		"upgraded":                  {passed: upgradeA + frame + toB, answer: switched},
		"declined, then other":      {upgradeA + firstLine, toB[len(firstLine):], "[b.test]", declined},
		"declined, then a frame":    {upgradeA, frame, "[]", declined},
		"HTTP/2":                    {passed: streams(streamA, streamA)},
		"HTTP/2, other comes later": {streams(streamA), streams(streamA, []string{":authority", "b.test"})[len(streams(streamA)):], "[b.test]", ""},
		"HTTP/2, other as host":     {streams(), streams(append(streamA, "host", "b.test"))[len(streams()):], "[b.test]", ""},
		"HTTP/2, no name":           {streams(), streams([]string{":path", "/"})[len(streams()):], "[]", ""},
		"SMTP":                      {passed: "EHLO me\r\nDATA\r\n" + toB},
		"Postgres":                  {passed: "\x00\x00\x00\x08\x04\xd2\x16\x2f" + helloA},
		"a long line":               {passed: "PUT " + long + "\n"},
	} {
		text := c.passed + c.stopped
		for _, guest := range []io.Reader{strings.NewReader(text), iotest.OneByteReader(strings.NewReader(text))} {
			got, refused := upload(Rules{Permit: onlyA}, guest, c.answer)
			assert.Equal(t, c.refused, refused, name)
			assert.True(t, got == c.passed, "%s: got %.200q", name, got)
		}
		// Where names are only denied, what cannot be read goes through as it is.
		if c.refused == "[]" {
			got, _ := upload(Rules{Permit: func(name string) bool { return name != "b.test" }}, strings.NewReader(text), c.answer)
			assert.True(t, got == text, "%s: got %.200q", name, got)
		}
	}
	got, refused := upload(Rules{Permit: onlyA}, strings.NewReader("GET /"+long+" HTTP/1.1\r\nHost: b.test\r\n\r\n"), "")
	assert.Equal(t, "[]", refused)
	assert.NotContains(t, got, "\n")
}

func TestRequestsAreSentInOneForm(t *testing.T) {
	got, refused := upload(Rules{Permit: onlyA, DefaultHost: "a.test"}, strings.NewReader("GET / HTTP/1.0\nX: y\n\n"), "")
	assert.Empty(t, refused)
	assert.Equal(t, "GET / HTTP/1.0\r\nHost: a.test\r\nX: y\r\n\r\n", got)
}

func TestOtherProtocolsOnAWebPort(t *testing.T) {
	for text, want := range map[string]string{"SSH-2.0-OpenSSH\r\n\x00": "", "\x80\x2e\x01\x03\x01": "[]", "GET\xa0/\xa0HTTP/1.1\r\n": "[]", "EHLO me\r\n": "[]"} {
		_, refused := upload(Rules{Permit: onlyA, WebPort: true}, strings.NewReader(text), "")
		assert.Equal(t, want, refused, text)
	}
	conn := New(Rules{Permit: onlyA, WebPort: true})
	var guest, server bytes.Buffer
	require.NoError(t, conn.Download(&guest, strings.NewReader("220 hello\r\n")))
	require.NoError(t, conn.Upload(&server, strings.NewReader("EHLO me\r\n")))
	assert.Equal(t, []string{"220 hello\r\n", "EHLO me\r\n"}, []string{guest.String(), server.String()})
}

func TestAnUnfinishedLineIsNotHeldBack(t *testing.T) {
	fromGuest, guest := io.Pipe()
	server, toServer := io.Pipe()
	defer guest.Close()
	go func() { _ = New(Rules{Permit: onlyA}).Upload(toServer, fromGuest) }()
	go fmt.Fprint(guest, "ping")
	got := make([]byte, 4)
	_, err := io.ReadFull(server, got)
	require.NoError(t, err)
	assert.Equal(t, "ping", string(got))
}
