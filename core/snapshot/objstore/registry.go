package objstore

import (
	"bytes"
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"maps"
	"net/http"
	"slices"
	"sync"

	"github.com/google/go-containerregistry/pkg/authn"
	"github.com/google/go-containerregistry/pkg/name"
	v1 "github.com/google/go-containerregistry/pkg/v1"
	"github.com/google/go-containerregistry/pkg/v1/remote"
	"github.com/google/go-containerregistry/pkg/v1/remote/transport"
	"github.com/google/go-containerregistry/pkg/v1/types"

	"github.com/forkd/forkd/core/errdefs"
	"github.com/forkd/forkd/core/image/oci"
)

const (
	rootType  types.MediaType = "application/vnd.forkd.snapshot.v1+json"
	chunkType types.MediaType = "application/vnd.forkd.chunk.v1+zstd"
	// maxLayers is the most blobs that one manifest names. ECR's users report a limit of 500.
	maxLayers = 400
)

// repository has a blob for each object, and a manifest whose configuration is the root.
// A snapshot of many objects has several such manifests, under an image index.
type repository struct {
	reference name.Reference
	auth      authn.Authenticator

	mu sync.Mutex
	// clients are by the scope that they have signed in for.
	clients map[string]*http.Client
}

func openRepository(reference string, access Access) (*repository, error) {
	parsed, err := name.ParseReference(reference)
	if err != nil {
		return nil, errdefs.Invalid.Errorf("oci://%.200s is not like oci://registry/repository:tag", reference)
	}
	credentials := oci.Credentials{Username: access.Key, Password: access.Secret, Token: access.Token}
	return &repository{reference: parsed, auth: credentials.Authenticator(), clients: map[string]*http.Client{}}, nil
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

// signIn is done once for each scope: a page fault may wait for a read, and registries limit the rate of requests.
func (r *repository) signIn(ctx context.Context, scope string) (*http.Client, error) {
	r.mu.Lock()
	defer r.mu.Unlock()
	if r.clients[scope] == nil {
		signed, err := transport.NewWithContext(ctx, r.reference.Context().Registry, r.auth, network, []string{r.reference.Scope(scope)})
		if err != nil {
			return nil, err
		}
		r.clients[scope] = &http.Client{Transport: signed}
	}
	return r.clients[scope], nil
}

func (r *repository) blobURL(rest string) string {
	repo := r.reference.Context()
	return fmt.Sprintf("%s://%s/v2/%s/blobs/%s", repo.Scheme(), repo.RegistryStr(), repo.RepositoryStr(), rest)
}

// ask is for what the library lacks: a range, and an upload in two requests.
func (r *repository) ask(ctx context.Context, method, address string, header http.Header, body []byte) (*http.Response, error) {
	scope := transport.PushScope
	if method == http.MethodGet || method == http.MethodHead {
		scope = transport.PullScope
	}
	client, err := r.signIn(ctx, scope)
	if err != nil {
		return nil, explainRegistry(err)
	}
	request, err := http.NewRequestWithContext(ctx, method, address, bytes.NewReader(body))
	if err != nil {
		return nil, err
	}
	maps.Copy(request.Header, header)
	response, err := client.Do(request)
	if err == nil {
		if err = transport.CheckError(response, http.StatusOK, http.StatusCreated, http.StatusAccepted, http.StatusPartialContent); err != nil {
			response.Body.Close()
		}
	}
	return response, explainRegistry(err)
}

func (r *repository) has(ctx context.Context, o Object) (bool, error) {
	response, err := r.ask(ctx, http.MethodHead, r.blobURL("sha256:"+o.SHA256), nil, nil)
	// Some refuse to speak of a repository until a push has made it. That push tells of wrong credentials.
	if errors.Is(err, errdefs.NotFound) || errors.Is(err, ErrRefused) {
		return false, nil
	} else if err != nil {
		return false, err
	}
	return true, response.Body.Close()
}

func (r *repository) put(ctx context.Context, o Object, data []byte) error {
	begun, err := r.ask(ctx, http.MethodPost, r.blobURL("uploads/"), nil, nil)
	if err != nil {
		return err
	}
	begun.Body.Close()
	upload, err := begun.Location()
	if err != nil {
		return errdefs.Invalid.Errorf("the registry names no place to upload to: %w", err)
	}
	query := upload.Query()
	query.Set("digest", "sha256:"+o.SHA256)
	upload.RawQuery = query.Encode()
	ended, err := r.ask(ctx, http.MethodPut, upload.String(), http.Header{"Content-Type": {"application/octet-stream"}}, data)
	if err != nil {
		return err
	}
	return ended.Body.Close()
}

func (r *repository) get(ctx context.Context, o Object, offset, length int64) ([]byte, error) {
	response, err := r.ask(ctx, http.MethodGet, r.blobURL("sha256:"+o.SHA256), http.Header{"Range": {fmt.Sprintf("bytes=%d-%d", offset, offset+length-1)}}, nil)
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

// rawManifest is a manifest or an image index.
type rawManifest struct {
	kind types.MediaType
	raw  []byte
}

func newRawManifest(kind types.MediaType, content any) rawManifest {
	raw, _ := json.Marshal(content)
	return rawManifest{kind, raw}
}

func (d rawManifest) RawManifest() ([]byte, error)        { return d.raw, nil }
func (d rawManifest) MediaType() (types.MediaType, error) { return d.kind, nil }

func describe(o Object, kind types.MediaType) v1.Descriptor {
	return v1.Descriptor{MediaType: kind, Size: o.Size, Digest: v1.Hash{Algorithm: "sha256", Hex: o.SHA256}}
}

func manifestOf(root Object, objects []Object) rawManifest {
	manifest := v1.Manifest{SchemaVersion: 2, MediaType: types.OCIManifestSchema1, Config: describe(root, rootType)}
	for _, o := range objects {
		manifest.Layers = append(manifest.Layers, describe(o, chunkType))
	}
	return newRawManifest(manifest.MediaType, manifest)
}

func (r *repository) byDigest(digest v1.Hash) name.Digest {
	return r.reference.Context().Digest(digest.String())
}

func (r *repository) publish(ctx context.Context, root Object, needed []Object) error {
	pusher, err := remote.NewPusher(r.options(ctx)...)
	if err != nil {
		return err
	} else if len(needed) <= maxLayers {
		return explainRegistry(pusher.Put(ctx, r.reference, manifestOf(root, needed)))
	}
	index := v1.IndexManifest{SchemaVersion: 2, MediaType: types.OCIImageIndex}
	for objects := range slices.Chunk(needed, maxLayers) {
		manifest := manifestOf(root, objects)
		described := describe(ObjectOf(manifest.raw), manifest.kind)
		if err := pusher.Put(ctx, r.byDigest(described.Digest), manifest); err != nil {
			return explainRegistry(err)
		}
		index.Manifests = append(index.Manifests, described)
	}
	return explainRegistry(pusher.Put(ctx, r.reference, newRawManifest(index.MediaType, index)))
}

// fetched has the fields of both kinds of rawManifest.
type fetched struct {
	digest    v1.Hash
	Config    v1.Descriptor   `json:"config"`
	Manifests []v1.Descriptor `json:"manifests"`
}

func (r *repository) fetch(ctx context.Context, reference name.Reference) (f fetched, err error) {
	found, err := remote.Get(reference, r.options(ctx)...)
	if err == nil {
		f.digest = found.Digest
		_ = json.Unmarshal(found.Manifest, &f) // or it is no snapshot
	}
	return f, explainRegistry(err)
}

func (r *repository) resolve(ctx context.Context) (Object, error) {
	found, err := r.fetch(ctx, r.reference)
	if err == nil && len(found.Manifests) > 0 {
		found, err = r.fetch(ctx, r.byDigest(found.Manifests[0].Digest))
	}
	if err == nil && found.Config.MediaType != rootType {
		err = errdefs.Invalid.Errorf("it is not a snapshot; `forkd from-image` builds one from an image")
	}
	return Object{found.Config.Digest.Hex, found.Config.Size}, err
}

func (r *repository) named(tag string) backend {
	return &repository{reference: r.reference.Context().Tag(tag), auth: r.auth, clients: map[string]*http.Client{}}
}

func (r *repository) names(ctx context.Context) ([]string, error) {
	tags, err := remote.List(r.reference.Context(), r.options(ctx)...)
	return tags, explainRegistry(err)
}

// unpublish goes by the digest, since most registries delete no tag.
func (r *repository) unpublish(ctx context.Context) error {
	found, err := r.fetch(ctx, r.reference)
	if err != nil {
		return err
	}
	for _, described := range append([]v1.Descriptor{{Digest: found.digest}}, found.Manifests...) {
		if err := remote.Delete(r.byDigest(described.Digest), r.options(ctx)...); err != nil {
			return explainRegistry(err)
		}
	}
	return nil
}
