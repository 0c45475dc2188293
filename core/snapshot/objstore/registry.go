package objstore

import (
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"net/http"
	"sync"

	"github.com/google/go-containerregistry/pkg/authn"
	"github.com/google/go-containerregistry/pkg/name"
	v1 "github.com/google/go-containerregistry/pkg/v1"
	"github.com/google/go-containerregistry/pkg/v1/remote"
	"github.com/google/go-containerregistry/pkg/v1/remote/transport"
	"github.com/google/go-containerregistry/pkg/v1/static"
	"github.com/google/go-containerregistry/pkg/v1/types"

	"github.com/forkd/forkd/core/errdefs"
	"github.com/forkd/forkd/core/image/oci"
)

const (
	rootType  types.MediaType = "application/vnd.forkd.snapshot.v1+json"
	chunkType types.MediaType = "application/vnd.forkd.chunk.v1+zstd"
)

// repository has a blob for each object, and a manifest whose configuration is the root.
type repository struct {
	reference name.Reference
	auth      authn.Authenticator

	mu     sync.Mutex
	reader *http.Client
}

func openRepository(reference string, access Access) (*repository, error) {
	parsed, err := name.ParseReference(reference)
	if err != nil {
		return nil, errdefs.Invalid.Errorf("oci://%.200s is not like oci://registry/repository:tag", reference)
	}
	credentials := oci.Credentials{Username: access.Key, Password: access.Secret, Token: access.Token}
	return &repository{reference: parsed, auth: credentials.Authenticator()}, nil
}

func (r *repository) options(ctx context.Context) []remote.Option {
	return []remote.Option{
		remote.WithContext(ctx), remote.WithAuth(r.auth), remote.WithTransport(network), remote.WithUserAgent("forkd"),
		remote.WithRetryBackoff(remote.Backoff{Steps: 1}), remote.WithRetryStatusCodes(),
	}
}

func explainRegistry(err error) error {
	if refusal, ok := errors.AsType[*transport.Error](err); ok {
		return classify(refusal.StatusCode, err)
	}
	return classify(0, err)
}

// signIn is done once, since a page fault may wait for each read.
func (r *repository) signIn(ctx context.Context) (*http.Client, error) {
	r.mu.Lock()
	defer r.mu.Unlock()
	if r.reader == nil {
		signed, err := transport.NewWithContext(ctx, r.reference.Context().Registry, r.auth, network, []string{r.reference.Scope(transport.PullScope)})
		if err != nil {
			return nil, err
		}
		r.reader = &http.Client{Transport: signed}
	}
	return r.reader, nil
}

// askBlob is for what the library lacks: a range.
func (r *repository) askBlob(ctx context.Context, method string, o Object, header http.Header) (*http.Response, error) {
	client, err := r.signIn(ctx)
	if err != nil {
		return nil, explainRegistry(err)
	}
	repo := r.reference.Context()
	request, err := http.NewRequestWithContext(ctx, method, fmt.Sprintf("%s://%s/v2/%s/blobs/sha256:%s", repo.Scheme(), repo.RegistryStr(), repo.RepositoryStr(), o.SHA256), nil)
	if err != nil {
		return nil, err
	}
	request.Header = header
	response, err := client.Do(request)
	if err == nil {
		if err = transport.CheckError(response, http.StatusOK, http.StatusPartialContent); err != nil {
			response.Body.Close()
		}
	}
	return response, explainRegistry(err)
}

func (r *repository) has(ctx context.Context, o Object) (bool, error) {
	response, err := r.askBlob(ctx, http.MethodHead, o, http.Header{})
	// Some refuse to speak of a repository until a push has made it. That push tells of wrong credentials.
	if errors.Is(err, errdefs.NotFound) || errors.Is(err, ErrRefused) {
		return false, nil
	} else if err != nil {
		return false, err
	}
	return true, response.Body.Close()
}

func (r *repository) put(ctx context.Context, _ Object, data []byte) error {
	return explainRegistry(remote.WriteLayer(r.reference.Context(), static.NewLayer(data, chunkType), r.options(ctx)...))
}

func (r *repository) get(ctx context.Context, o Object, offset, length int64) ([]byte, error) {
	response, err := r.askBlob(ctx, http.MethodGet, o, http.Header{"Range": {fmt.Sprintf("bytes=%d-%d", offset, offset+length-1)}})
	if err != nil {
		return nil, err
	}
	defer response.Body.Close()
	if response.StatusCode == http.StatusOK { // a registry need not have ranges
		if _, err := io.Copy(io.Discard, io.LimitReader(response.Body, offset)); err != nil {
			return nil, classify(0, err)
		}
	}
	return readUpTo(response.Body, length)
}

type rawManifest struct{ v1.Manifest }

func (m rawManifest) RawManifest() ([]byte, error)      { return json.Marshal(m.Manifest) }
func (rawManifest) MediaType() (types.MediaType, error) { return types.OCIManifestSchema1, nil }

func describe(o Object, kind types.MediaType) v1.Descriptor {
	return v1.Descriptor{MediaType: kind, Size: o.Size, Digest: v1.Hash{Algorithm: "sha256", Hex: o.SHA256}}
}

func (r *repository) publish(ctx context.Context, root Object, needed []Object) error {
	manifest := v1.Manifest{SchemaVersion: 2, MediaType: types.OCIManifestSchema1, Config: describe(root, rootType)}
	for _, o := range needed {
		manifest.Layers = append(manifest.Layers, describe(o, chunkType))
	}
	return explainRegistry(remote.Put(r.reference, rawManifest{manifest}, r.options(ctx)...))
}

func (r *repository) resolve(ctx context.Context) (Object, error) {
	found, err := remote.Get(r.reference, r.options(ctx)...)
	if err != nil {
		return Object{}, explainRegistry(err)
	}
	var manifest v1.Manifest
	if json.Unmarshal(found.Manifest, &manifest) != nil || manifest.Config.MediaType != rootType {
		return Object{}, errdefs.Invalid.Errorf("it is not a snapshot; `forkd from-image` builds one from an image")
	}
	return Object{manifest.Config.Digest.Hex, manifest.Config.Size}, nil
}

func (r *repository) named(tag string) backend {
	return &repository{reference: r.reference.Context().Tag(tag), auth: r.auth}
}

func (r *repository) names(ctx context.Context) ([]string, error) {
	tags, err := remote.List(r.reference.Context(), r.options(ctx)...)
	return tags, explainRegistry(err)
}

// unpublish goes by the digest, since most registries delete no tag.
func (r *repository) unpublish(ctx context.Context) error {
	found, err := remote.Head(r.reference, r.options(ctx)...)
	if err == nil {
		err = remote.Delete(r.reference.Context().Digest(found.Digest.String()), r.options(ctx)...)
	}
	return explainRegistry(err)
}
