package secret

import (
	"crypto/ecdsa"
	"crypto/elliptic"
	"crypto/rand"
	"crypto/x509"
	"crypto/x509/pkix"
	"encoding/pem"
	"time"

	"github.com/forkd/forkd/core/base/ident"
)

// authorityYears outlasts any snapshot that trusts it.
const authorityYears = 30

// newAuthority makes the certificate and key that sign for secrets' hosts, as PEM.
func newAuthority() (certPEM, keyPEM string, err error) {
	key, err := ecdsa.GenerateKey(elliptic.P256(), rand.Reader)
	if err != nil {
		return "", "", err
	}
	template := &x509.Certificate{
		// A guest from a pack may trust another host's too, and roots are looked up by name.
		Subject:   pkix.Name{Organization: []string{"forkd"}, CommonName: ident.New("forkd-secrets")},
		NotBefore: time.Now().AddDate(0, -1, 0), NotAfter: time.Now().AddDate(authorityYears, 0, 0),
		KeyUsage: x509.KeyUsageCertSign | x509.KeyUsageCRLSign, BasicConstraintsValid: true, IsCA: true, MaxPathLenZero: true,
	}
	cert, err := x509.CreateCertificate(rand.Reader, template, template, key.Public(), key)
	if err != nil {
		return "", "", err
	}
	private, err := x509.MarshalPKCS8PrivateKey(key)
	return encodePEM("CERTIFICATE", cert), encodePEM("PRIVATE KEY", private), err
}

func encodePEM(kind string, der []byte) string {
	return string(pem.EncodeToMemory(&pem.Block{Type: kind, Bytes: der}))
}
