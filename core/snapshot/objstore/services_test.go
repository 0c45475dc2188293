package objstore

import (
	"bytes"
	"encoding/json"
	"fmt"
	"io"
	"log"
	"net/http"
	"net/http/httptest"
	"strings"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"github.com/google/go-containerregistry/pkg/registry"
	v1 "github.com/google/go-containerregistry/pkg/v1"
	"github.com/stretchr/testify/require"

	"github.com/forkd/forkd/core/errdefs"
)

// These servers enforce the limits and policies of real services.

// registryBehind has a gate that reports whether it has answered in the registry's place.
func registryBehind(t *testing.T, gate func(w http.ResponseWriter, r *http.Request, body []byte) bool) *Store {
	inner := registry.New(registry.Logger(log.New(io.Discard, "", 0)))
	server := httptest.NewServer(http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		body, _ := io.ReadAll(r.Body)
		if r.Body = io.NopCloser(bytes.NewReader(body)); !gate(w, r, body) {
			inner.ServeHTTP(w, r)
		}
	}))
	t.Cleanup(server.Close)
	store, err := Open("oci://"+server.Listener.Addr().String()+"/team/tables:v1", Access{})
	require.NoError(t, err)
	return store
}

// push stores so many objects as a transfer does, and the first is the root.
func push(t *testing.T, s *Store, count int) (Object, error) {
	return s.Publish(t.Context(), func(string) (root Object, all []Object, err error) {
		for i := range count {
			data := fmt.Append(nil, "object ", i)
			has, err := s.Has(t.Context(), ObjectOf(data))
			if err == nil && !has {
				_, err = s.Put(t.Context(), data)
			}
			if err != nil {
				return root, nil, err
			}
			all = append(all, ObjectOf(data))
		}
		return all[0], all[1:], nil
	})
}

func requireRoundTrip(t *testing.T, s *Store, count int) {
	t.Helper()
	root, err := push(t, s, count)
	require.NoError(t, err)
	named, err := s.Resolve(t.Context())
	require.NoError(t, err)
	require.Equal(t, root, named)
	data, err := s.Get(t.Context(), named)
	require.NoError(t, err)
	require.Equal(t, "object 0", string(data))
}

func TestARegistryThatLimitsLayers(t *testing.T) {
	const count = 1100
	var requests, layers, deleted atomic.Int64
	s := registryBehind(t, func(w http.ResponseWriter, r *http.Request, body []byte) bool {
		var manifest v1.Manifest
		_ = json.Unmarshal(body, &manifest)
		requests.Add(1)
		layers.Add(int64(len(manifest.Layers)))
		if r.Method == http.MethodDelete {
			deleted.Add(1)
		} else if len(manifest.Layers) > 500 {
			http.Error(w, "too many layers", http.StatusBadRequest)
			return true
		}
		return false
	})
	requireRoundTrip(t, s, count)
	require.EqualValues(t, count-1, layers.Load(), "the registry must keep every one")
	require.Less(t, requests.Load(), int64(3*count+25))
	require.NoError(t, s.Unpublish(t.Context()))
	require.EqualValues(t, 4, deleted.Load(), "the index and its manifests")
}

func TestARegistryThatSaysWhenToComeBack(t *testing.T) {
	t.Parallel()
	var opens atomic.Pointer[time.Time]
	var early atomic.Int64
	s := registryBehind(t, func(w http.ResponseWriter, r *http.Request, _ []byte) bool {
		switch {
		case r.Method == http.MethodDelete:
			w.Header().Set("Retry-After", time.Now().Add(6*time.Hour).UTC().Format(http.TimeFormat))
		case r.Method == http.MethodPost && opens.CompareAndSwap(nil, new(time.Now().Add(time.Second))):
			w.Header().Set("Retry-After", "1")
		case r.Method == http.MethodPost && time.Now().Before(*opens.Load()):
			early.Add(1)
		default:
			return false
		}
		w.WriteHeader(http.StatusTooManyRequests)
		return true
	})
	requireRoundTrip(t, s, 3)
	require.Zero(t, early.Load())
	err := s.Unpublish(t.Context())
	require.ErrorIs(t, err, errdefs.Unavailable)
	require.Regexp(t, `left alone for (5h59m|6h0m)`, err)
}

// strictBucket is in eu-west-1, and lets the key "team" get and put, but not list.
func strictBucket(t *testing.T) (endpoint string, misdirected *atomic.Int64) {
	var objects sync.Map
	misdirected = &atomic.Int64{}
	server := httptest.NewServer(http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		refuse := func(status int, code string) {
			w.WriteHeader(status)
			fmt.Fprintf(w, "<Error><Code>%s</Code><Message>%[1]s</Message></Error>", code)
		}
		body, _ := io.ReadAll(r.Body)
		switch data, found := objects.Load(r.URL.Path); {
		case !strings.Contains(r.Header.Get("Authorization"), "/eu-west-1/"):
			misdirected.Add(1)
			w.Header().Set("X-Amz-Bucket-Region", "eu-west-1")
			refuse(http.StatusMovedPermanently, "PermanentRedirect")
		case !strings.Contains(r.Header.Get("Authorization"), "Credential=team/"):
			refuse(http.StatusForbidden, "InvalidAccessKeyId")
		case r.Method == http.MethodPut:
			objects.Store(r.URL.Path, body)
		case found:
			http.ServeContent(w, r, "", time.Now(), bytes.NewReader(data.([]byte)))
		default:
			refuse(http.StatusForbidden, "AccessDenied")
		}
	}))
	t.Cleanup(server.Close)
	return server.URL, misdirected
}

func TestABucketInAnotherRegionThatMayNotBeListed(t *testing.T) {
	endpoint, misdirected := strictBucket(t)
	as := func(key string) *Store {
		s, err := Open("s3://bucket/team/tables", Access{Endpoint: endpoint, Region: "us-east-2", Key: key, Secret: "secret"})
		require.NoError(t, err)
		return s
	}
	requireRoundTrip(t, as("team"), 5)
	require.EqualValues(t, 1, misdirected.Load())

	_, err := as("team").Named("absent").Resolve(t.Context())
	require.ErrorContains(t, err, "team/snapshots/absent may be missing")
	_, err = push(t, as("stranger"), 1)
	require.ErrorIs(t, err, ErrRefused)
	require.ErrorContains(t, err, "InvalidAccessKeyId")
}
