package local

import (
	"bytes"
	"crypto/tls"
	"errors"
	"fmt"
	"log/slog"
	"net"
	"sync"

	"github.com/forkd/forkd/bridge/client"
	"github.com/forkd/forkd/core/config"
	"github.com/forkd/forkd/core/config/document"
	"github.com/forkd/forkd/core/errdefs"
)

// listeners are where the daemon serves.
type listeners struct {
	// public is on the configured address. With TLS, local is a second one, on loopback and without:
	// this host's clients then need not trust a certificate that is made out to another name.
	public, local net.Listener
	// peers is for the other nodes of a cluster, and nil without one.
	peers net.Listener
	// forwarded is public's port on loopback, where `kubectl port-forward` connects to a node. It may be nil.
	forwarded net.Listener
}

// open needs a close even after an error.
func (l *listeners) open(cfg config.Config) (err error) {
	if l.public, err = listen(cfg.Listen); err != nil {
		return err
	}
	if address := l.public.Addr().(*net.TCPAddr); cfg.Cluster.Store != "" && address.IP.IsGlobalUnicast() {
		if l.forwarded, err = listen(fmt.Sprint("127.0.0.1:", address.Port)); err != nil {
			slog.Warn("kubectl port-forward will not reach this node", "error", err)
		}
	}
	if l.local = l.public; cfg.TLSCert != "" {
		keys := &keyPair{certFile: cfg.TLSCert, keyFile: cfg.TLSKey}
		if err := keys.reload(); err != nil {
			return err
		}
		// Websockets and the proxy take over a connection, which HTTP/2 does not allow.
		secure := &tls.Config{MinVersion: tls.VersionTLS12, NextProtos: []string{"http/1.1"}, GetCertificate: keys.get}
		if l.public = tls.NewListener(l.public, secure); l.forwarded != nil {
			l.forwarded = tls.NewListener(l.forwarded, secure)
		}
		if l.local, err = listen("127.0.0.1:0"); err != nil {
			return err
		}
	}
	if cfg.Cluster.Store != "" {
		if l.peers, err = net.Listen("tcp", cfg.Cluster.Listen); err != nil {
			return errdefs.Conflict.Errorf("cluster.listen: %w", err)
		}
	}
	return nil
}

// advertised is where the other nodes reach this one.
func (l *listeners) advertised(cfg config.Config) (string, error) {
	if l.peers == nil || cfg.Cluster.Address != "" {
		return cfg.Cluster.Address, nil
	} else if l.peers.Addr().(*net.TCPAddr).IP.IsUnspecified() {
		return "", errdefs.Invalid.Errorf("cluster.listen is %s, so cluster.address must say where the other nodes reach this one", cfg.Cluster.Listen)
	}
	return l.peers.Addr().String(), nil
}

// tlsURL is empty without TLS.
func (l *listeners) tlsURL() string {
	if l.public == l.local {
		return ""
	}
	return localURL("https", l.public.Addr().String())
}

func (l *listeners) logExposure() {
	if address := l.public.Addr().String(); l.public != l.local {
		slog.Info("listening with TLS", "address", address)
	} else if !client.IsLoopback(address) {
		slog.Warn("tokens cross the network in the clear: set tls_cert and tls_key", "address", address)
	}
}

func (l *listeners) close() {
	for _, listener := range []net.Listener{l.public, l.local, l.forwarded, l.peers} {
		if listener != nil {
			listener.Close()
		}
	}
}

// keyPair follows its files, so that a renewed certificate needs no restart.
type keyPair struct {
	certFile, keyFile string

	mu        sync.Mutex
	cert, key []byte
	parsed    *tls.Certificate
	warned    bool
}

// reload keeps the last good pair if it fails.
func (k *keyPair) reload() error {
	cert, certErr := document.ReadText(k.certFile)
	key, keyErr := document.ReadText(k.keyFile)
	if err := errors.Join(document.Locate(k.certFile, certErr), document.Locate(k.keyFile, keyErr)); err != nil {
		return errdefs.Invalid.Errorf("reading tls_cert and tls_key, which are in PEM form: %w", err)
	}
	if k.parsed != nil && bytes.Equal(cert, k.cert) && bytes.Equal(key, k.key) {
		return nil
	}
	parsed, err := tls.X509KeyPair(cert, key)
	if err != nil {
		return errdefs.Invalid.Errorf("tls_cert %s and tls_key %s must be a certificate and its unencrypted key, in PEM form: %w", k.certFile, k.keyFile, err)
	}
	k.cert, k.key, k.parsed = cert, key, &parsed
	return nil
}

func (k *keyPair) get(*tls.ClientHelloInfo) (*tls.Certificate, error) {
	k.mu.Lock()
	defer k.mu.Unlock()
	err := k.reload()
	if err != nil && !k.warned {
		slog.Warn("keeping the last certificate", "error", err)
	}
	k.warned = err != nil
	return k.parsed, nil
}
