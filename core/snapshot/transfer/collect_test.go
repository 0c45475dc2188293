package transfer

import (
	"bytes"
	"context"
	"fmt"
	"io"
	"maps"
	"net/http"
	"net/http/httptest"
	"slices"
	"strings"
	"sync"
	"testing"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/forkd/forkd/core/errdefs"
	"github.com/forkd/forkd/core/snapshot/objstore"
)

const recordPath = "/bucket/path/chunks/collection"

// bucket serves objects by their paths, as S3 would.
type bucket struct {
	mu      sync.Mutex
	objects map[string][]byte
	// before and changed run around a request. The second holds mu, and only runs for a write or a removal.
	before  func(*http.Request)
	changed func()
}

func (b *bucket) ServeHTTP(w http.ResponseWriter, r *http.Request) {
	body, _ := io.ReadAll(r.Body)
	if b.before != nil {
		b.before(r)
	}
	b.mu.Lock()
	defer b.mu.Unlock()
	switch data, found := b.objects[r.URL.Path]; {
	case r.Method == http.MethodPut:
		b.objects[r.URL.Path] = body
	case r.Method == http.MethodDelete:
		delete(b.objects, r.URL.Path)
		w.WriteHeader(http.StatusNoContent)
	case r.URL.Query().Has("prefix"):
		fmt.Fprint(w, "<ListBucketResult>")
		for path, data := range b.objects {
			if key := strings.TrimPrefix(path, "/bucket/"); strings.HasPrefix(key, r.URL.Query().Get("prefix")) {
				fmt.Fprintf(w, "<Contents><Key>%s</Key><Size>%d</Size></Contents>", key, len(data))
			}
		}
		fmt.Fprint(w, "</ListBucketResult>")
	case found:
		http.ServeContent(w, r, "", time.Now(), bytes.NewReader(data))
	default:
		w.WriteHeader(http.StatusNotFound)
	}
	if b.changed != nil && (r.Method == http.MethodPut || r.Method == http.MethodDelete) {
		b.changed()
	}
}

func (b *bucket) link(t *testing.T) Link {
	server := httptest.NewServer(b)
	t.Cleanup(server.Close)
	store, err := objstore.Open("s3://bucket/path/name", objstore.Access{Endpoint: server.URL, Region: "here"})
	require.NoError(t, err)
	return Link{Store: store, Cache: &Cache{Dir: t.TempDir(), Limit: 1 << 30}, Progress: &Progress{}}
}

func (l Link) named(name string) Link {
	l.Store = l.Store.Named(name)
	return l
}

func allNames(_ context.Context, names []string) (Needs, error) { return Needs{Snapshots: names}, nil }

func TestACollectionThatEndsAtAnyStepLosesNothing(t *testing.T) {
	t.Parallel()
	b := &bucket{objects: map[string][]byte{}}
	link, shared, live, dead := b.link(t), patchy(1, 1<<16), patchy(2, 1<<16), patchy(3, 1<<16)
	send(t, link, live, shared, live)
	alive := slices.Collect(maps.Keys(b.objects))
	send(t, link.named("dead"), dead, shared, dead)
	keepOne := func(context.Context, []string) (Needs, error) { return Needs{Snapshots: []string{"name"}}, nil }

	var steps []map[string][]byte
	b.changed = func() { steps = append(steps, maps.Clone(b.objects)) }
	foreseen, err := Collect(t.Context(), link.Store, true, keepOne)
	require.NoError(t, err)
	require.Empty(t, steps)
	collected, err := Collect(t.Context(), link.Store, false, keepOne)
	require.NoError(t, err)
	require.Equal(t, foreseen, collected)
	require.ElementsMatch(t, append(alive, recordPath), slices.Collect(maps.Keys(b.objects)))

	require.Greater(t, len(steps), 5)
	for _, left := range steps {
		left[recordPath] = []byte(`{"id": "gc-lapsed"}`) // as the next push writes it after its wait
		later := (&bucket{objects: left}).link(t)
		requireStored(t, later, live, shared, live)
		if _, isNamed := left["/bucket/path/snapshots/dead"]; isNamed {
			requireStored(t, later.named("dead"), dead, shared, dead)
		}
		later.Cache = link.Cache // which knows the indexes that may have lost their chunks
		send(t, later.named("again"), dead, shared, dead)
		requireStored(t, later.named("again"), dead, shared, dead)
	}
}

func TestAPushIsWholeWhereverACollectionOverlapsIt(t *testing.T) {
	t.Parallel()
	const requestsOfAPush = 8
	old, other := patchy(1, 1<<16), patchy(2, 1<<16)
	var steps sync.WaitGroup
	defer steps.Wait()
	// A collection takes seconds, which it spends waiting.
	for at := 1; at <= requestsOfAPush; at++ {
		steps.Go(func() {
			t.Run(fmt.Sprint("before request ", at), func(t *testing.T) {
				b := &bucket{objects: map[string][]byte{}}
				link := b.link(t)
				send(t, link, old, old, old)
				send(t, link, other, other, other)

				requests, collected, failure := make(chan int, 1), Collected{}, error(nil)
				requests <- 0
				b.before = func(*http.Request) {
					count := <-requests + 1
					if requests <- count; count == at {
						collected, failure = Collect(t.Context(), link.Store, false, allNames)
					}
				}
				send(t, link.named("racer"), old, old, old)
				require.NoError(t, failure)
				require.Positive(t, collected.KeptBytes, "the push was over before the collection")
				requireStored(t, link.named("racer"), old, old, old)
				requireStored(t, link, other, other, other)
			})
		})
	}
}

func TestACollectionRemovesNothingUnlessItCanReadEveryName(t *testing.T) {
	b := &bucket{objects: map[string][]byte{}}
	link, data := b.link(t), patchy(1, 1<<16)
	_, err := Collect(t.Context(), link.Store, false, allNames)
	require.ErrorIs(t, err, errdefs.NotFound)

	send(t, link, data, data, data)
	b.objects["/bucket/path/snapshots/name"] = []byte("of a later format")
	before := len(b.objects)
	_, err = Collect(t.Context(), link.Store, false, allNames)
	require.ErrorContains(t, err, "nothing was removed, since name cannot be read")
	require.Len(t, b.objects, before)
}
