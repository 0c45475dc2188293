package secret

import (
	"bytes"
	"context"
	"errors"
	"fmt"
	"io"
	"os"
	"path"
	"slices"
	"time"

	"github.com/forkd/forkd/core/errdefs"
	"github.com/forkd/forkd/core/guest"
)

const (
	// mainBundle is where Debian, Alpine and Arch keep their roots. Trust makes it on other images.
	mainBundle = "/etc/ssl/certs/ca-certificates.crt"
	// anchor keeps the authority in that bundle when update-ca-certificates makes it anew.
	anchor = "/usr/local/share/ca-certificates/forkd-secrets.crt"

	maxBundleBytes = 4 << 20
	trustTimeout   = 2 * time.Minute
)

var (
	// otherBundles are Fedora's, SUSE's and LibreSSL's.
	otherBundles = []string{"/etc/pki/tls/certs/ca-bundle.crt", "/etc/ssl/ca-bundle.pem", "/etc/ssl/cert.pem"}
	// trustVariables are read by OpenSSL, Go and httpx; requests and pip; curl; git; and Node.js.
	trustVariables = []string{"SSL_CERT_FILE", "REQUESTS_CA_BUNDLE", "CURL_CA_BUNDLE", "GIT_SSL_CAINFO", "NODE_EXTRA_CA_CERTS"}
)

// Files is a guest's file system. Trust runs no program there, since an image need not have any.
type Files interface {
	ReadFile(ctx context.Context, target guest.Path, output io.Writer) error
	WriteFile(ctx context.Context, target guest.Path, mode uint32, content io.Reader) error
}

// Trust adds the authority to a guest's roots, and to any bundle that its
// environment names. It writes nothing to a guest that has it already.
func (v *Vault) Trust(ctx context.Context, files Files, env []string) error {
	k, err := v.load(false)
	if err != nil {
		return err
	}
	ctx, cancel := context.WithTimeoutCause(ctx, trustTimeout, errdefs.Unavailable.Errorf("the guest has not answered after %s", trustTimeout))
	defer cancel()
	roots := roots{files, []byte(k.AuthorityCert)}
	err = roots.addToSystem(ctx)
	var named []string
	for _, variable := range trustVariables {
		if name := lookup(env, variable); err == nil && path.IsAbs(name) && name != mainBundle && !slices.Contains(named, name) {
			named = append(named, name)
			_, err = roots.addTo(ctx, name)
		}
	}
	if err != nil {
		return fmt.Errorf("making the guest trust the certificates of its secrets' hosts: %w", err)
	}
	return nil
}

type roots struct {
	files     Files
	authority []byte
}

func (r roots) addToSystem(ctx context.Context) error {
	bundle, err := r.read(ctx, mainBundle)
	if err != nil || bytes.Contains(bundle, r.authority) {
		return err
	}
	for _, name := range otherBundles {
		if len(bundle) > 0 {
			break
		}
		if bundle, err = r.addTo(ctx, name); err != nil {
			return err
		}
	}
	if len(bundle) == 0 {
		// The variables turn programs away from the roots that they came with, so they need others.
		bundle = hostRoots()
	}
	if err := r.write(ctx, anchor, r.authority); err != nil {
		return err
	}
	return r.write(ctx, mainBundle, r.with(bundle))
}

// addTo extends a bundle if it exists, and returns what it held.
func (r roots) addTo(ctx context.Context, name string) ([]byte, error) {
	bundle, err := r.read(ctx, name)
	if err != nil || len(bundle) == 0 || bytes.Contains(bundle, r.authority) {
		return bundle, err
	}
	return bundle, r.write(ctx, name, r.with(bundle))
}

func (r roots) with(bundle []byte) []byte { return slices.Concat(bundle, []byte("\n"), r.authority) }

// read gives nothing for what is missing or not a file.
func (r roots) read(ctx context.Context, name string) ([]byte, error) {
	content := &bounded{name: name}
	err := r.files.ReadFile(ctx, guest.Path{Name: name}, content)
	if errors.Is(err, errdefs.NotFound) || errors.Is(err, errdefs.Invalid) {
		return nil, nil
	}
	return content.data, err
}

func (r roots) write(ctx context.Context, name string, content []byte) error {
	return r.files.WriteFile(ctx, guest.Path{Name: name}, guest.KeepMode, bytes.NewReader(content))
}

func hostRoots() []byte {
	for _, name := range append([]string{mainBundle}, otherBundles...) {
		if bundle, err := os.ReadFile(name); err == nil {
			return bundle
		}
	}
	return nil
}

type bounded struct {
	name string
	data []byte
}

func (b *bounded) Write(p []byte) (int, error) {
	if len(b.data)+len(p) > maxBundleBytes {
		return 0, errdefs.Conflict.Errorf("%.200q is over the limit of %d bytes for a bundle of certificates", b.name, maxBundleBytes)
	}
	b.data = append(b.data, p...)
	return len(p), nil
}
