package intercept

import (
	"bufio"
	"bytes"
	"crypto/tls"
	"encoding/pem"
	"fmt"
	"io"
	"net"
	"net/http"
	"net/http/httputil"
	"os"
	"os/exec"
	"path/filepath"
	"strings"
	"sync/atomic"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/forkd/forkd/core/base/testenv"
)

// recorder passes on each request as text.
func recorder() (http.HandlerFunc, chan string) {
	seen := make(chan string, 16)
	return func(w http.ResponseWriter, r *http.Request) {
		text, _ := httputil.DumpRequest(r, true)
		user, password, _ := r.BasicAuth()
		seen <- fmt.Sprintf("%s\nbasic %s:%s", text, user, password)
		w.Header().Set("Connection", "close") // so that the proxy must dial again
	}, seen
}

func TestValuesGoOnlyIntoHeadersForTheirHosts(t *testing.T) {
	handler, seen := recorder()
	r := rigFor(t, handler)
	for host, want := range map[string][2]string{
		"api.test": {value, otherPlaceholder}, "API.test.": {value, otherPlaceholder}, "a.b.other.test": {placeholder, otherValue},
		"other.test": {placeholder, otherPlaceholder}, "port.test": {placeholder, otherPlaceholder},
	} {
		target := "/a%2Fb/" + placeholder + "?a=1;b=" + placeholder
		require.Equal(t, http.StatusOK, r.do(r.request("POST", "https://"+host+target, strings.NewReader(placeholder))).StatusCode)
		got := <-seen
		for _, part := range []string{"POST " + target + " ", "Bearer " + want[0] + "\r\n", "X-Other: " + want[1] + "\r\n", "\r\n\r\n" + placeholder} {
			assert.Contains(t, got, part, host)
		}
	}
	request := r.request("GET", "https://api.test/", nil)
	request.SetBasicAuth("git", placeholder)
	r.do(request)
	assert.Contains(t, <-seen, "basic git:"+value)
	r.do(r.request("TRACE", "https://api.test/", nil))
	assert.Contains(t, <-seen, "Bearer "+placeholder)

	transport := r.client.Transport.(*http.Transport).Clone()
	transport.Protocols = &http.Protocols{}
	transport.Protocols.SetHTTP2(true)
	r.client.Transport = transport
	r.do(r.request("GET", "https://api.test/", nil))
	assert.Regexp(t, `(?s)HTTP/2.0.*Bearer sk-`, <-seen)
}

func TestRefusedRequestsSendNothing(t *testing.T) {
	handler, seen := recorder()
	_, unknown := open(t.TempDir())
	for cause, server := range map[string]string{
		"unknown authority":    serveTLS(t, unknown, "", handler),
		"valid for wrong.test": serveTLS(t, public, "wrong.test", handler),
	} {
		r := newRig(t, server)
		reply := r.do(r.request("GET", "https://api.test/", nil))
		assert.Equal(t, http.StatusBadGateway, reply.StatusCode)
		assert.Contains(t, reply.body, cause)
	}
	r := rigFor(t, handler)
	for head, status := range map[string]string{
		"GET / HTTP/1.1\r\nHost: front.test":                 "421",
		"GET https://front.test/ HTTP/1.1\r\nHost: api.test": "421",
		"GET / HTTP/1.0": "421",
		"CONNECT api.test:443 HTTP/1.1\r\nHost: api.test":                                     "405",
		"GET / HTTP/1.1\r\nHost: api.test\r\nX-Big: " + strings.Repeat("a", 2*maxHeaderBytes): "431",
	} {
		conn := r.dialTLS("api.test")
		go fmt.Fprintf(conn, "%s\r\nX-Key: %s\r\n\r\n", head, placeholder)
		line, _ := bufio.NewReader(conn).ReadString('\n')
		assert.Contains(t, line, status, "%.60s", head)
	}
	_, err := tls.Dial("tcp", r.address, &tls.Config{RootCAs: r.guestTLS.RootCAs, ServerName: "denied.other.test"})
	assert.Error(t, err, "a secret opens no name that the policy refuses")
	assert.Empty(t, seen)

	swap := newSwap([]secret{{placeholder: placeholder, value: strings.Repeat("v", 8<<10)}})
	_, err = swap.reveal(http.Header{"X-Key": {strings.Repeat(placeholder, 9)}})
	assert.ErrorIs(t, err, errTooLarge)
}

// Each side waits for the other, so this ends only if nothing is held back.
func TestBodiesStreamBothWays(t *testing.T) {
	r := rigFor(t, func(w http.ResponseWriter, r *http.Request) {
		control := http.NewResponseController(w)
		_ = control.EnableFullDuplex()
		for piece := make([]byte, 3); ; _ = control.Flush() {
			if _, err := io.ReadFull(r.Body, piece); err != nil {
				return
			}
			_, _ = w.Write(piece)
		}
	})
	upload, feed := io.Pipe()
	go fmt.Fprint(feed, "one")
	reply, err := r.client.Do(r.request("POST", "https://api.test/", upload))
	require.NoError(t, err)
	defer reply.Body.Close()
	for _, piece := range []string{"one", value[:2] + "\n", "end"} {
		if piece != "one" {
			fmt.Fprint(feed, piece)
		}
		got := make([]byte, 3)
		_, err := io.ReadFull(reply.Body, got)
		require.NoError(t, err)
		assert.Equal(t, piece, string(got))
	}
	feed.Close()
}

func TestAnUpgradeLastsUntilTheSecretsChange(t *testing.T) {
	r := rigFor(t, func(w http.ResponseWriter, r *http.Request) {
		if r.Header.Get("Authorization") != "Bearer "+value {
			return
		}
		conn, buffered, _ := http.NewResponseController(w).Hijack()
		defer conn.Close()
		fmt.Fprintf(conn, "HTTP/1.1 101 Switching Protocols\r\nConnection: Upgrade\r\nUpgrade: websocket\r\nSec-WebSocket-Protocol: %s\r\n\r\n", value)
		_, _ = io.Copy(conn, buffered)
	})
	request := r.request("GET", "https://api.test/", nil)
	request.Header.Set("Connection", "Upgrade")
	request.Header.Set("Upgrade", "websocket")
	reply, err := r.client.Do(request)
	require.NoError(t, err)
	defer reply.Body.Close()
	require.Equal(t, http.StatusSwitchingProtocols, reply.StatusCode)
	assert.Equal(t, placeholder, reply.Header.Get("Sec-WebSocket-Protocol"))
	fmt.Fprintln(reply.Body.(io.Writer), placeholder)
	lines := bufio.NewScanner(reply.Body)
	require.True(t, lines.Scan())
	assert.Equal(t, placeholder, lines.Text())
	r.stop()
	assert.False(t, lines.Scan())
}

func TestOtherProtocolsPassThrough(t *testing.T) {
	r := newRig(t, accept(t, func(conn net.Conn) {
		defer conn.Close()
		fmt.Fprint(conn, "220 first\n")
		heard, _ := io.ReadAll(conn)
		fmt.Fprintf(conn, "heard %s", heard)
	}))
	for _, guestIsFirst := range []bool{false, true} {
		conn, err := net.Dial("tcp", r.address)
		require.NoError(t, err)
		reader := bufio.NewReader(conn)
		if !guestIsFirst {
			_, _ = reader.Peek(1)
		}
		fmt.Fprint(conn, "X-Key: "+placeholder)
		require.NoError(t, conn.(*net.TCPConn).CloseWrite())
		got, _ := io.ReadAll(reader)
		assert.Equal(t, "220 first\nheard X-Key: "+placeholder, string(got))
		conn.Close()
	}
	state := rigFor(t, nil).dialTLS("api.test", "imap").ConnectionState()
	assert.Equal(t, "imap", state.NegotiatedProtocol)
}

func TestConnectionsAreBounded(t *testing.T) {
	r := rigFor(t, nil)
	for range maxConnections {
		r.dialTLS("api.test")
	}
	_, err := tls.Dial("tcp", r.address, &tls.Config{RootCAs: r.guestTLS.RootCAs, ServerName: "api.test"})
	assert.Error(t, err)
}

func TestRequestsAreBounded(t *testing.T) {
	r := rigFor(t, func(w http.ResponseWriter, r *http.Request) {
		_ = http.NewResponseController(w).Flush()
		<-r.Context().Done()
	})
	defer r.stop()
	transport := r.client.Transport.(*http.Transport)
	transport.Protocols = &http.Protocols{}
	transport.Protocols.SetHTTP2(true)
	for range maxRequests {
		reply, err := r.client.Do(r.request("GET", "https://api.test/", nil))
		require.NoError(t, err)
		defer reply.Body.Close()
		require.Equal(t, http.StatusOK, reply.StatusCode)
	}
	assert.Equal(t, http.StatusTooManyRequests, r.do(r.request("GET", "https://api.test/", nil)).StatusCode)
}

func TestAServerThatTiredOfWaitingIsDialledAgain(t *testing.T) {
	handler, seen := recorder()
	behind, hangUp, hungUp := serveTLS(t, public, "", handler), make(chan struct{}), make(chan struct{})
	var dialled atomic.Bool
	r := newRig(t, accept(t, func(conn net.Conn) {
		defer conn.Close()
		if !dialled.Swap(true) {
			<-hangUp
			conn.Close()
			close(hungUp)
		} else if server, err := net.Dial("tcp", behind); err == nil {
			defer server.Close()
			splice(conn, server, conn, server)
		}
	}))
	conn := r.dialTLS("api.test")
	close(hangUp)
	<-hungUp
	require.NoError(t, r.request("POST", "https://api.test/", strings.NewReader("body")).Write(conn))
	line, _ := bufio.NewReader(conn).ReadString('\n')
	require.Contains(t, line, "200")
	assert.Contains(t, <-seen, value)
}

// Python has verified like this since 3.13.
func TestLeavesPassStrictVerification(t *testing.T) {
	if _, err := exec.LookPath("openssl"); err != nil {
		testenv.Missing(t, "openssl is not installed")
	}
	r, name := rigFor(t, nil), strings.Repeat("a", 63)+".other.test"
	roots := filepath.Join(t.TempDir(), "roots.pem")
	require.NoError(t, os.WriteFile(roots, r.authority.GetCertPem(), 0o600))
	verify := exec.Command("openssl", "verify", "-x509_strict", "-auth_level", "2", "-purpose", "sslserver", "-verify_hostname", name, "-CAfile", roots)
	verify.Stdin = bytes.NewReader(pem.EncodeToMemory(&pem.Block{Type: "CERTIFICATE", Bytes: r.dialTLS(name).ConnectionState().PeerCertificates[0].Raw}))
	output, err := verify.CombinedOutput()
	assert.NoError(t, err, string(output))
}
