package e2e

import (
	"bytes"
	"compress/gzip"
	"crypto/ecdsa"
	"crypto/elliptic"
	"crypto/rand"
	"crypto/tls"
	"crypto/x509"
	"crypto/x509/pkix"
	"encoding/base64"
	"encoding/pem"
	"fmt"
	"io"
	"io/fs"
	"net/http"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"sync"
	"syscall"
	"testing"
	"time"

	"github.com/stretchr/testify/require"
	"golang.org/x/sys/unix"
)

// secretHosts are three HTTPS servers that note the credentials they get. The
// daemon trusts the certificates of api.example.com and other.example.com, and
// not that of forged.example.com.
type secretHosts struct {
	// roots is the file of the trusted certificate.
	roots string
	// proceed lets /stream or /split go on.
	proceed chan struct{}

	mu sync.Mutex
	// got has "api VALUE" and the like, for each request with credentials.
	got []string
}

func newSecretHosts(t testing.TB, w *internet) *secretHosts {
	h := &secretHosts{roots: filepath.Join(t.TempDir(), "roots.pem"), proceed: make(chan struct{}, 1)}
	trusted := selfSigned(t)
	require.NoError(t, os.WriteFile(h.roots, pem.EncodeToMemory(&pem.Block{Type: "CERTIFICATE", Bytes: trusted.Certificate[0]}), 0o644))
	for name, certificate := range map[string]tls.Certificate{"api": trusted, "other": trusted, "forged": selfSigned(t)} {
		listener := w.listen(t, w.server(t, name+".example.com")+":443")
		serveOn(t, tls.NewListener(listener, &tls.Config{Certificates: []tls.Certificate{certificate}}), func(reply http.ResponseWriter, request *http.Request) {
			h.serve(name, reply, request)
		})
	}
	return h
}

func selfSigned(t testing.TB) tls.Certificate {
	key, err := ecdsa.GenerateKey(elliptic.P256(), rand.Reader)
	require.NoError(t, err)
	template := &x509.Certificate{
		Subject: pkix.Name{CommonName: rand.Text()}, DNSNames: []string{"*.example.com"},
		NotBefore: time.Now().Add(-time.Hour), NotAfter: time.Now().Add(24 * time.Hour),
	}
	der, err := x509.CreateCertificate(rand.Reader, template, template, key.Public(), key)
	require.NoError(t, err)
	return tls.Certificate{Certificate: [][]byte{der}, PrivateKey: key}
}

func (h *secretHosts) serve(name string, reply http.ResponseWriter, request *http.Request) {
	credential := strings.TrimPrefix(request.Header.Get("Authorization"), "Bearer ")
	if _, password, ok := request.BasicAuth(); ok {
		credential = password
	}
	if credential == "" {
		reply.Header().Set("WWW-Authenticate", `Basic realm="test"`)
		reply.WriteHeader(http.StatusUnauthorized)
		return
	}
	h.mu.Lock()
	h.got = append(h.got, name+" "+credential)
	h.mu.Unlock()
	switch request.URL.Path {
	case "/echo":
		reply.Header().Set("X-Echo", credential)
		fmt.Fprint(reply, "bad key: ", credential)
	case "/split":
		fmt.Fprint(reply, "key: ", credential[:10])
		_ = http.NewResponseController(reply).Flush()
		select {
		case <-h.proceed:
			fmt.Fprint(reply, credential[10:])
		case <-request.Context().Done():
		}
	case "/gzip", "/unknown":
		reply.Header().Set("Content-Encoding", request.URL.Path[1:])
		compressed := gzip.NewWriter(reply)
		fmt.Fprint(compressed, "key: ", credential)
		compressed.Close()
	case "/stream":
		fmt.Fprint(reply, "first")
		_ = http.NewResponseController(reply).Flush()
		select {
		case <-h.proceed:
			fmt.Fprint(reply, "second")
		case <-request.Context().Done():
		}
	case "/repo.git/info/refs":
		fmt.Fprintf(reply, "%040d\trefs/heads/main\n", 1)
	case "/repo.git/HEAD":
		fmt.Fprintln(reply, "ref: refs/heads/main")
	case "/simple/private/":
		fmt.Fprint(reply, `<!DOCTYPE html><a href="private-1.0-py3-none-any.whl">private</a>`)
	default:
		fmt.Fprintln(reply, "welcome")
	}
}

// take returns what has come since the last call, without repeats.
func (h *secretHosts) take() string {
	h.mu.Lock()
	defer h.mu.Unlock()
	got := h.got
	h.got = nil
	return strings.Join(slices.Compact(got), ", ")
}

// forms are a text and its base64 at each alignment, without the characters that its neighbours affect.
func forms(text string) [][]byte {
	all := [][]byte{[]byte(text)}
	for skip := range 3 {
		all = append(all, base64.RawStdEncoding.AppendEncode(nil, []byte(text[skip:][:(len(text)-skip)/3*3])))
	}
	return all
}

func holds(data []byte, text string) bool {
	return slices.ContainsFunc(forms(text), func(form []byte) bool { return bytes.Contains(data, form) })
}

// search lists, for each text, the files under a directory that hold it in some form.
// It leaves out mounts, which are views of those files.
func search(t testing.TB, dir string, texts ...string) map[string][]string {
	var root unix.Stat_t
	require.NoError(t, unix.Stat(dir, &root))
	found := map[string][]string{}
	require.NoError(t, filepath.WalkDir(dir, func(path string, entry fs.DirEntry, _ error) error {
		info, err := entry.Info()
		if err == nil && info.IsDir() && info.Sys().(*syscall.Stat_t).Dev != root.Dev {
			return fs.SkipDir
		} else if err == nil && info.Mode().IsRegular() {
			eachPiece(t, path, func(piece []byte) {
				for _, text := range texts {
					if holds(piece, text) {
						found[text] = append(found[text], strings.TrimPrefix(path, dir+"/"))
					}
				}
			})
		}
		return nil
	}))
	return found
}

// eachPiece reads a file in pieces that overlap, and skips its holes.
func eachPiece(t testing.TB, path string, use func([]byte)) {
	const size, overlap = 1 << 20, 256
	file, err := os.Open(path)
	if os.IsNotExist(err) {
		return
	}
	require.NoError(t, err)
	defer file.Close()
	piece := make([]byte, size+overlap)
	for at := int64(0); ; at += size {
		if at, err = file.Seek(at, unix.SEEK_DATA); err != nil {
			require.ErrorIs(t, err, unix.ENXIO)
			return
		}
		n, err := file.ReadAt(piece, at)
		require.True(t, err == nil || err == io.EOF, err)
		use(piece[:n])
	}
}
