package oci

import (
	"context"
	"errors"
	"fmt"
	"io"
	"net/http"
	"net/url"
	"path"
	"strings"
	"time"

	"github.com/google/go-containerregistry/pkg/authn"
	"github.com/google/go-containerregistry/pkg/name"
	v1 "github.com/google/go-containerregistry/pkg/v1"
	"github.com/google/go-containerregistry/pkg/v1/remote"
	"github.com/google/go-containerregistry/pkg/v1/remote/transport"

	"github.com/forkd/forkd/core/base/stall"
	"github.com/forkd/forkd/core/errdefs"
)

// stallTimeout ends a download that has stopped, but never one that is only slow.
var stallTimeout = time.Minute

// Credentials open a registry: a user and a password, or a bearer token. The zero value is anonymous.
type Credentials struct {
	Username, Password, Token string
	// IdentityToken is what some registries give `docker login` to keep in place of a password.
	IdentityToken string
}

// Format keeps credentials out of logs and errors.
func (Credentials) Format(w fmt.State, _ rune) { _, _ = io.WriteString(w, "(credentials)") }

// Authenticator presents them to a registry.
func (c Credentials) Authenticator() authn.Authenticator {
	if c == (Credentials{}) {
		return authn.Anonymous
	}
	return authn.FromConfig(authn.AuthConfig{Username: c.Username, Password: c.Password, RegistryToken: c.Token, IdentityToken: c.IdentityToken})
}

func parseReference(reference string) (name.Reference, error) {
	parsed, err := name.ParseReference(reference)
	if err != nil {
		// It may hold a password, as in a URL.
		if address, err := url.Parse(reference); err == nil && address.User != nil {
			reference = address.Redacted()
		}
		return nil, errdefs.Invalid.Errorf("image: %.200q is not a reference such as python:3.12 or ghcr.io/owner/name:tag", reference)
	}
	return parsed, nil
}

// CheckReference refuses what cannot name an image in a registry.
func CheckReference(reference string) error {
	_, err := parseReference(reference)
	return err
}

// RegistryOf returns the host of a reference's registry, as Mirrors and logins are filed. It is empty for what is no reference.
func RegistryOf(reference string) string {
	parsed, err := parseReference(reference)
	if err != nil {
		return ""
	}
	return parsed.Context().RegistryStr()
}

// SameRegistry takes docker.io to be index.docker.io.
func SameRegistry(a, b string) bool {
	first, firstErr := name.NewRegistry(a)
	second, secondErr := name.NewRegistry(b)
	return firstErr == nil && secondErr == nil && first.RegistryStr() == second.RegistryStr()
}

// Puller says how to reach registries.
type Puller struct {
	Credentials Credentials
	// PublicOnly is for a caller who may reach public addresses only, and the mirrors.
	PublicOnly bool
	// Mirrors has the URL of one for each registry.
	Mirrors map[string]string
}

// Pull asks a registry's mirror about an image, and the registry itself if that fails. The layers can be read for as long as ctx lasts.
func (p Puller) Pull(ctx context.Context, reference string) (*Image, error) {
	parsed, err := parseReference(reference)
	if err != nil {
		return nil, err
	}
	var mirrorFailure string
	for registry, mirror := range p.Mirrors {
		if !SameRegistry(registry, parsed.Context().RegistryStr()) {
			continue
		}
		image, err := pullMirrored(ctx, parsed, mirror)
		if err == nil {
			return image, nil
		}
		mirrorFailure = "\nIts mirror was asked first: " + err.Error()
	}
	network := remote.DefaultTransport
	if p.PublicOnly {
		network = publicTransport
	}
	image, err := pullOver(ctx, network, parsed, p.Credentials)
	if err != nil {
		return nil, fmt.Errorf("the image %s: %w%s", reference, err, mirrorFailure)
	}
	return image, nil
}

// pullMirrored never gives the mirror the credentials for the registry, but those that are saved for the mirror itself.
func pullMirrored(ctx context.Context, original name.Reference, mirror string) (*Image, error) {
	var options []name.Option
	place, isPlain := strings.CutPrefix(strings.TrimPrefix(mirror, "https://"), "http://")
	if isPlain {
		options = append(options, name.Insecure)
	}
	separator := ":"
	if _, isDigest := original.(name.Digest); isDigest {
		separator = "@"
	}
	mirrored, err := name.ParseReference(path.Join(place, original.Context().RepositoryStr())+separator+original.Identifier(), options...)
	if err != nil {
		return nil, err
	}
	saved, err := DockerCredentials(mirrored.String())
	if err != nil {
		return nil, err
	}
	return pullOver(ctx, remote.DefaultTransport, mirrored, saved)
}

func pullOver(ctx context.Context, network http.RoundTripper, reference name.Reference, credentials Credentials) (*Image, error) {
	image, err := pull(reference, remote.WithContext(ctx), remote.WithAuth(credentials.Authenticator()),
		remote.WithPlatform(platform), remote.WithTransport(stall.Transport{Network: network, Timeout: stallTimeout}), remote.WithUserAgent("forkd"))
	return image, explain(err)
}

func pull(reference name.Reference, options ...remote.Option) (*Image, error) {
	found, err := remote.Get(reference, options...)
	if err != nil {
		return nil, err
	}
	if found.MediaType.IsSchema1() {
		return nil, errdefs.Unsupported.Errorf("it has Docker's first manifest format, which is obsolete: push it again")
	}
	if found.MediaType.IsIndex() { // the library's error does not say which platforms there are
		if _, err := forGuests("index", found.Manifest); err != nil {
			return nil, err
		}
	}
	image, err := found.Image()
	if err != nil {
		return nil, err
	}
	manifest, err := image.Manifest()
	if err != nil {
		return nil, errdefs.Invalid.Errorf("its manifest is malformed: %.200s", err.Error())
	}
	if size := manifest.Config.Size; size < 0 || size > maxDocument {
		return nil, errdefs.TooLarge.Errorf("its configuration has %d bytes, and the limit is %d", size, maxDocument)
	}
	config, err := image.RawConfigFile()
	if err != nil {
		return nil, err
	}
	layers := make([]Layer, len(manifest.Layers))
	for i, listed := range manifest.Layers {
		layers[i] = Layer{Size: listed.Size, open: func() (io.ReadCloser, error) { return download(image, listed.Digest) }}
	}
	return newImage(config, layers)
}

func download(image v1.Image, digest v1.Hash) (body io.ReadCloser, err error) {
	layer, err := image.LayerByDigest(digest)
	if err == nil {
		body, err = layer.Compressed()
	}
	return body, explain(err)
}

// explain never gives the class Unauthorized, which is about forkd's own token.
func explain(err error) error {
	refusal, refused := errors.AsType[*transport.Error](err)
	switch {
	case errors.Is(err, errPrivate):
		return errPrivate
	case err == nil || errors.As(err, new(errdefs.Class)):
		return err
	case refused && (refusal.StatusCode == http.StatusUnauthorized || refusal.StatusCode == http.StatusForbidden):
		return errdefs.Invalid.Errorf("the registry refused access (%d): the name is wrong, or the credentials (registry_auth) are wrong or missing", refusal.StatusCode)
	case refused && refusal.StatusCode == http.StatusNotFound:
		return errdefs.NotFound.Errorf("the registry does not have it: %.300s", err.Error())
	}
	return errdefs.Unavailable.Errorf("the registry: %.500s", err.Error())
}
