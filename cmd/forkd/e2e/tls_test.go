package e2e

import (
	"crypto/ecdsa"
	"crypto/elliptic"
	"crypto/rand"
	"crypto/x509"
	"encoding/pem"
	"net"
	"os"
	"path/filepath"
	"strings"
	"testing"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/forkd/forkd/core/base/testenv"
	"github.com/forkd/forkd/core/config/datadir"
)

// writeCertificate makes one that signs itself, for the address 127.0.0.1.
func writeCertificate(t *testing.T, certFile, keyFile string) {
	key, err := ecdsa.GenerateKey(elliptic.P256(), rand.Reader)
	require.NoError(t, err)
	model := &x509.Certificate{NotBefore: time.Now().Add(-time.Hour), NotAfter: time.Now().Add(time.Hour), IPAddresses: []net.IP{net.IPv4(127, 0, 0, 1)}}
	model.Subject.CommonName = rand.Text()
	cert, err := x509.CreateCertificate(rand.Reader, model, model, key.Public(), key)
	require.NoError(t, err)
	private, err := x509.MarshalPKCS8PrivateKey(key)
	require.NoError(t, err)
	require.NoError(t, os.WriteFile(certFile, pem.EncodeToMemory(&pem.Block{Type: "CERTIFICATE", Bytes: cert}), 0o600))
	require.NoError(t, os.WriteFile(keyFile, pem.EncodeToMemory(&pem.Block{Type: "PRIVATE KEY", Bytes: private}), 0o600))
}

func TestTLS(t *testing.T) {
	testenv.NotInLab(t)
	dir := t.TempDir()
	cert, key, otherCert, otherKey := filepath.Join(dir, "cert"), filepath.Join(dir, "key"), filepath.Join(dir, "cert2"), filepath.Join(dir, "key2")
	writeCertificate(t, cert, key)
	writeCertificate(t, otherCert, otherKey)
	for cause, env := range map[string][]string{
		"set both or neither":       {"FORKD_TLS_CERT=" + cert},
		"no such file":              {"FORKD_TLS_CERT=" + cert, "FORKD_TLS_KEY=" + dir + "/absent"},
		"does not match public key": {"FORKD_TLS_CERT=" + cert, "FORKD_TLS_KEY=" + otherKey},
		"may have been switched":    {"FORKD_TLS_CERT=" + key, "FORKD_TLS_KEY=" + cert},
	} {
		refused := (&daemon{dir: dir + "/data", env: env}).forkd("serve")
		require.Equal(t, 1, refused.status)
		require.Contains(t, refused.stderr, cause)
		require.NoDirExists(t, dir+"/data")
	}

	d := newDir(t, "FORKD_TLS_CERT="+cert, "FORKD_TLS_KEY="+key)
	id := d.ok(t, "fork") // which starts the daemon, and trusts no certificate
	address, err := datadir.ReadAddress(d.dir)
	require.NoError(t, err)
	remote := func(url, trusted string) *daemon {
		return &daemon{dir: dir + "/elsewhere", env: []string{"FORKD_URL=" + url, "FORKD_TOKEN=" + d.token(), "FORKD_CA_CERT=" + trusted}}
	}
	// exec goes over a websocket.
	require.Equal(t, "in and out", remote(address.TLSURL, cert).forkdWithInput("in and out", "exec", "-i", id, "--", "cat").stdout)
	for _, trusted := range []string{"", otherCert} {
		require.Contains(t, remote(address.TLSURL, trusted).forkd("ls").stderr, "FORKD_CA_CERT")
	}
	require.Contains(t, remote(strings.Replace(address.TLSURL, "https", "http", 1), cert).forkd("ls").stderr, "https://")

	// Halfway through a renewal the old pair is served, and after it the new one.
	require.NoError(t, os.Rename(otherKey, key))
	require.Contains(t, remote(address.TLSURL, cert).ok(t, "ls"), id)
	require.NoError(t, os.Rename(otherCert, cert))
	require.Contains(t, remote(address.TLSURL, cert).ok(t, "ls"), id)
}
