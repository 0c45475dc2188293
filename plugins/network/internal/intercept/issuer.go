package intercept

import (
	"crypto/ecdsa"
	"crypto/elliptic"
	"crypto/rand"
	"crypto/tls"
	"crypto/x509"
	"crypto/x509/pkix"
	"time"

	"github.com/forkd/forkd/core/plugin/network"
)

// leafMargin is how far a guest's clock may be off.
const leafMargin = 7 * 24 * time.Hour

// issuer signs a leaf for each connection, which costs less than the handshake does.
type issuer struct {
	authority tls.Certificate
	leafKey   *ecdsa.PrivateKey
}

func newIssuer(authority *network.Authority) (*issuer, error) {
	pair, err := tls.X509KeyPair(authority.GetCertPem(), authority.GetKeyPem())
	if err != nil {
		return nil, err
	}
	key, err := ecdsa.GenerateKey(elliptic.P256(), rand.Reader)
	return &issuer{authority: pair, leafKey: key}, err
}

func (i *issuer) issue(name string) (tls.Certificate, error) {
	der, err := x509.CreateCertificate(rand.Reader, &x509.Certificate{
		Subject:   pkix.Name{Organization: []string{"forkd"}},
		DNSNames:  []string{name},
		NotBefore: time.Now().Add(-leafMargin), NotAfter: time.Now().Add(leafMargin),
		KeyUsage: x509.KeyUsageDigitalSignature, ExtKeyUsage: []x509.ExtKeyUsage{x509.ExtKeyUsageServerAuth},
		BasicConstraintsValid: true,
	}, i.authority.Leaf, i.leafKey.Public(), i.authority.PrivateKey)
	return tls.Certificate{Certificate: [][]byte{der}, PrivateKey: i.leafKey}, err
}
