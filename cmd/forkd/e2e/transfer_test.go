package e2e

import (
	"bytes"
	"cmp"
	"fmt"
	"io"
	"net/http"
	"net/http/httptest"
	"net/http/httputil"
	"path/filepath"
	"slices"
	"strings"
	"sync"
	"sync/atomic"
	"syscall"
	"testing"
	"time"

	"github.com/minio/minio-go/v7"
	"github.com/stretchr/testify/require"

	"github.com/forkd/forkd/bridge/api"
	"github.com/forkd/forkd/bridge/client"
	"github.com/forkd/forkd/core/base/testenv"
	"github.com/forkd/forkd/core/base/testenv/rig"
	"github.com/forkd/forkd/core/errdefs"
	"github.com/forkd/forkd/core/image/oci/ocitest"
)

// meter stands before a store, counts the bodies that pass, and may refuse.
type meter struct {
	url           string
	sent, fetched atomic.Int64
	// refuse returns a status in the store's place, or 0.
	refuse atomic.Pointer[func(*http.Request) int]
}

func newMeter(t testing.TB, address string) *meter {
	m := &meter{}
	proxy := &httputil.ReverseProxy{
		Rewrite: func(call *httputil.ProxyRequest) { call.Out.URL.Scheme, call.Out.URL.Host = "http", address },
		ModifyResponse: func(reply *http.Response) error {
			if reply.Request.Method == http.MethodGet {
				m.fetched.Add(reply.ContentLength)
			}
			return nil
		},
	}
	server := httptest.NewServer(http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		if refuse := m.refuse.Load(); refuse != nil {
			if status := (*refuse)(r); status != 0 {
				_, _ = io.Copy(io.Discard, r.Body)
				w.WriteHeader(status)
				return
			}
		}
		m.sent.Add(r.ContentLength)
		proxy.ServeHTTP(w, r)
	}))
	t.Cleanup(server.Close)
	m.url = server.URL
	return m
}

func (m *meter) refusing(refuse func(*http.Request) int) { m.refuse.Store(&refuse) }

// newEmptyDaemon has the kernel and the image, and no snapshot.
func newEmptyDaemon(t testing.TB, env ...string) *daemon {
	d := newDaemonOn(t, env...)
	require.NoError(t, d.DeleteSnapshot(within(t), "python", client.DeleteOptions{Force: true}))
	return d
}

// noisyBranch changes memory and disk with what cannot be compressed, and returns the hashes that a child must give.
func (d *daemon) noisyBranch(t testing.TB, tag string) (hashes string, changed int64) {
	b := d.one(t)
	b.eval(t, "import hashlib, os; noise = os.urandom(8 << 20); f = open('/srv/noise', 'wb'); f.write(os.urandom(4 << 20)); f.flush(); os.fsync(f)")
	hashes = b.noiseHashes(t)
	defer b.kill(t)
	return hashes, *b.branchWith(t, api.BranchRequest{Tag: tag}).DiffPhysicalBytes
}

func (b box) noiseHashes(t testing.TB) string {
	return b.eval(t, "hashlib.md5(noise).hexdigest()") + b.sh(t, "dd if=/srv/noise iflag=direct bs=1M status=none | md5sum")
}

func TestPushAndPullWithS3(t *testing.T) {
	testenv.Slow(t)
	testenv.NotInLab(t)
	store, ctx := newStore(t), within(t)
	m := newMeter(t, store.Address)
	settings := append(store.Settings(), "FORKD_S3_ENDPOINT="+m.url)
	from, to := newDaemon(t, settings...), newEmptyDaemon(t, settings...)
	const base, branch = "s3://" + rig.Bucket + "/team/base", "s3://" + rig.Bucket + "/team/branch"
	chunks := func() (objects []minio.ObjectInfo) {
		for object := range store.Client.ListObjects(ctx, rig.Bucket, minio.ListObjectsOptions{Prefix: "team/chunks/"}) {
			require.NoError(t, object.Err)
			objects = append(objects, object)
		}
		return objects
	}

	// This pull backs off for long, so it runs beside the rest.
	throttled, gaveUp := newMeter(t, store.Address), make(chan error, 1)
	throttled.refusing(func(*http.Request) int { return http.StatusTooManyRequests })
	go func() {
		access := &api.StoreAccess{Endpoint: throttled.url, Key: store.Key, Secret: store.Secret}
		gaveUp <- failure(to.Pull(ctx, api.PullRequest{URL: "s3://" + rig.Bucket + "/team/throttled", Access: access}, nil))
	}()

	// A push that breaks off is taken up where it was, and throttling only slows it.
	var calls atomic.Int64
	m.refusing(func(r *http.Request) int {
		if r.Method == http.MethodPut && m.sent.Load() > 50*mebibyte {
			return http.StatusForbidden
		}
		return 0
	})
	require.Contains(t, from.forkd("push", base, "--tag", "python").stderr, "refused access")
	_, err := to.Pull(ctx, api.PullRequest{URL: base}, nil)
	require.ErrorIs(t, err, errdefs.NotFound)
	var tried sync.Map
	m.refusing(func(r *http.Request) int {
		if _, again := tried.LoadOrStore(r.Method+r.URL.Path, nil); !again && calls.Add(1)%4 == 0 {
			return http.StatusServiceUnavailable
		}
		return 0
	})
	require.Equal(t, base, from.ok(t, "push", base, "--tag", "python"))
	var stored int64
	ofBase := chunks()
	for _, object := range ofBase {
		stored += object.Size
	}
	require.Less(t, m.sent.Load(), stored+20*mebibyte, "only chunks that were under way are sent twice")
	require.Equal(t, "python", to.ok(t, "pull", base))
	require.Equal(t, "42", to.one(t).eval(t, "int(np.arange(7).sum()) * 2"))

	hashes, changed := from.noisyBranch(t, "noisy")
	m.sent.Store(0)
	pushed, err := from.Push(ctx, "noisy", api.PushRequest{URL: branch}, nil)
	require.NoError(t, err)
	t.Logf("the base takes %d bytes in the store. The branch changed %d, and its push sent %d", stored, changed, m.sent.Load())
	require.Greater(t, m.sent.Load(), int64(12*mebibyte))
	require.LessOrEqual(t, float64(m.sent.Load()), 1.2*float64(changed))
	require.InDelta(t, m.sent.Load(), pushed.MovedBytes, 1024)

	victim := slices.MaxFunc(slices.DeleteFunc(chunks(), func(object minio.ObjectInfo) bool {
		return slices.ContainsFunc(ofBase, func(old minio.ObjectInfo) bool { return old.Key == object.Key })
	}), func(a, b minio.ObjectInfo) int { return cmp.Compare(a.Size, b.Size) })
	requireRefusal := func(request api.PullRequest, class errdefs.Class, message string) {
		t.Helper()
		_, err := to.Pull(ctx, request, nil)
		require.ErrorIs(t, err, class)
		require.ErrorContains(t, err, message)
		require.Equal(t, []string{"python"}, to.tagList(t))
	}
	m.fetched.Store(0)
	require.NoError(t, store.Client.RemoveObject(ctx, rig.Bucket, victim.Key, minio.RemoveObjectOptions{}))
	requireRefusal(api.PullRequest{URL: branch}, errdefs.Conflict, filepath.Base(victim.Key)+" is missing")
	_, err = store.Client.PutObject(ctx, rig.Bucket, victim.Key, bytes.NewReader(make([]byte, victim.Size)), victim.Size, minio.PutObjectOptions{})
	require.NoError(t, err)
	requireRefusal(api.PullRequest{URL: branch}, errdefs.Conflict, "does not match its hash")
	requireRefusal(api.PullRequest{URL: branch, Access: &api.StoreAccess{Endpoint: m.url, Key: store.Key, Secret: "wrong"}}, errdefs.Invalid, "credentials are wrong")
	requireRefusal(api.PullRequest{URL: "s3://no-such-bucket/a"}, errdefs.Invalid, "bucket does not exist")
	from.ok(t, "push", branch, "--tag", "noisy", "--verify")
	err = <-gaveUp
	require.ErrorIs(t, err, errdefs.Unavailable)
	require.ErrorContains(t, err, "throttling")
	require.Equal(t, []string{"python"}, to.tagList(t))
	m.refuse.Store(nil)
	m.fetched.Store(0)
	require.Equal(t, "noisy", to.ok(t, "pull", branch))
	require.Less(t, m.fetched.Load(), pushed.MovedBytes+mebibyte, "the base is here already")
	require.Equal(t, hashes, to.childOf(t, "noisy").noiseHashes(t))
	require.NotContains(t, from.log()+to.log(), store.Secret)
}

func TestInstanceRoleIsAskedForOnlyWhenConfigured(t *testing.T) {
	testenv.WithoutRaceDetector(t)
	store := newStore(t)
	var asked atomic.Int64
	metadata := httptest.NewServer(http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		if asked.Add(1); strings.HasSuffix(r.URL.Path, "/role") {
			fmt.Fprintf(w, `{"Code": "Success", "AccessKeyId": %q, "SecretAccessKey": %q, "Expiration": %q}`, store.Key, store.Secret, time.Now().Add(time.Hour).Format(time.RFC3339))
		} else {
			fmt.Fprint(w, "role")
		}
	}))
	defer metadata.Close()
	d := newDaemon(t, "FORKD_S3_ENDPOINT=http://"+store.Address, "AWS_EC2_METADATA_SERVICE_ENDPOINT="+metadata.URL, "HOME="+t.TempDir())
	const url = "s3://" + rig.Bucket + "/nothing"
	require.Contains(t, d.forkd("pull", url).stderr, "credentials are wrong or missing")
	require.Zero(t, asked.Load())
	d.signal(t, syscall.SIGTERM)
	d.env = append(d.env, "FORKD_S3_INSTANCE_ROLE=true")
	require.NoError(t, d.serve())
	require.Contains(t, d.forkd("pull", url).stderr, "nothing of that name")
	require.Positive(t, asked.Load())
}

var registryAccess = &api.StoreAccess{Key: ocitest.Username, Secret: ocitest.Password}

func TestAChildStartsBeforeItsMemoryHasArrived(t *testing.T) {
	testenv.RequireHypervisor(t, "firecracker")
	testenv.Slow(t)
	registry := ocitest.NewRegistry(t)
	m := newMeter(t, registry.Host)
	url := "oci://" + strings.TrimPrefix(m.url, "http://") + "/python:v1"
	pushed, err := shared.Push(t.Context(), "python", api.PushRequest{URL: url, Access: registryAccess}, nil)
	require.NoError(t, err)
	arriving := func(d *daemon) bool {
		records, _ := filepath.Glob(filepath.Join(d.dir, "arriving", "*.json"))
		return len(records) > 0
	}

	// Whole chunks are refused, so that the outcome does not depend on when the fetching of the rest begins.
	var requests, refusals atomic.Int64
	to := newEmptyDaemon(t, "FORKD_MEMORY=uffd")
	registry.BlobBytes.Store(0)
	_, err = to.Pull(within(t), api.PullRequest{URL: url, Access: registryAccess, Lazy: true}, nil)
	require.NoError(t, err)
	eager := registry.BlobBytes.Load() // the disk, which is never lazy
	m.refusing(func(r *http.Request) int {
		var from, to int64
		requests.Add(1)
		if _, err := fmt.Sscanf(r.Header.Get("Range"), "bytes=%d-%d", &from, &to); err == nil && to-from > 320<<10 {
			refusals.Add(1)
			return http.StatusServiceUnavailable
		}
		return 0
	})
	child := to.one(t)
	require.Equal(t, "42", child.eval(t, "6 * 7"))
	early := registry.BlobBytes.Load()
	t.Logf("at the first answer: %d requests, of which %d were refused, and %d bytes of %d", requests.Load(), refusals.Load(), early, pushed.MovedBytes)
	require.True(t, arriving(to))

	// The rest comes through a restart of the daemon.
	to.signal(t, syscall.SIGKILL)
	require.NoError(t, to.serve())
	require.Equal(t, "45", child.eval(t, "int(np.arange(10).sum())"))
	m.refuse.Store(nil)
	eventually(t, "all has arrived", func() bool { return !arriving(to) })
	lacked := registry.BlobBytes.Load()
	t.Logf("this host has the image, and lacked %d, of which the pull fetched %d", lacked, eager)
	require.Less(t, early, pushed.MovedBytes/4)
	require.Less(t, early-eager, (lacked-eager)/4)
	require.Equal(t, "45", child.fork(t, 1)[0].eval(t, "int(np.arange(10).sum())"))
}
