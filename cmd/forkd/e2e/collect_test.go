package e2e

import (
	"fmt"
	"testing"

	"github.com/minio/minio-go/v7"
	"github.com/stretchr/testify/require"

	"github.com/forkd/forkd/bridge/api"
	"github.com/forkd/forkd/core/base/testenv"
	"github.com/forkd/forkd/core/base/testenv/rig"
)

func storedUnder(t testing.TB, store *rig.Store, prefix string) (bytes int64) {
	for object := range store.Client.ListObjects(within(t), rig.Bucket, minio.ListObjectsOptions{Prefix: prefix, Recursive: true}) {
		require.NoError(t, object.Err)
		bytes += object.Size
	}
	return bytes
}

func TestAPushThatRacesACollectionIsWhole(t *testing.T) {
	testenv.Slow(t)
	testenv.WithoutRaceDetector(t)
	store := newStore(t)
	from, to := newDaemon(t, store.Settings()...), newDaemon(t, store.Settings()...)
	const team = "s3://" + rig.Bucket + "/team"
	hashes, _ := from.noisyBranch(t, "noisy")
	from.noisyBranch(t, "dead")
	for _, tag := range []string{"noisy", "dead", "python"} {
		from.ok(t, "push", team+"/replaced", "--tag", tag)
	}
	before := storedUnder(t, store, "team/")
	require.Contains(t, from.ok(t, "gc", team, "--dry-run"), "would free")
	require.Equal(t, before, storedUnder(t, store, "team/"))

	collected := make(chan outcome)
	go func() { collected <- to.forkd("gc", team) }()
	eventually(t, "the collection has announced itself", func() bool { return storedUnder(t, store, "team/chunks/collection") > 0 })
	from.ok(t, "push", team+"/racer", "--tag", "noisy")
	result := <-collected
	require.Zero(t, result.status, result.stderr)
	require.Less(t, storedUnder(t, store, "team/"), before-12*mebibyte)
	require.Equal(t, hashes, to.childOf(t, to.ok(t, "pull", team+"/racer")).noiseHashes(t))
	require.Contains(t, from.forkd("gc", team+"/racer").stderr, "holds no snapshots")
}

func theStoreHoldsWhatIsAlive(t *testing.T, f *fleet) {
	owner, other, ctx := f.nodes[0], f.nodes[1], t.Context()
	b := owner.hosting(t, 1)[0]
	for i := range soakOr(100, 8) {
		b.eval(t, fmt.Sprintf("import os; noise = os.urandom(2 << 20); count = %d", i))
		require.True(t, b.do(t, owner.Pause).Stored)
	}
	url := "s3://" + rig.Bucket + "/cluster"
	before := storedUnder(t, f.store, "cluster/")
	require.NoError(t, failure(other.Collect(ctx, api.CollectRequest{URL: url})))
	after := storedUnder(t, f.store, "cluster/")
	require.Less(t, after, before)

	// A node that has nothing of it needs the store to be whole.
	require.NoError(t, failure(owner.Drain(ctx, api.DrainRequest{})))
	moved := b.through(other)
	moved.requireOwnState(t)
	require.Equal(t, fmt.Sprint(soakOr(100, 8)-1), moved.eval(t, "count"))

	// What is alive is what a push of it as one layer takes, with the tag that it came from.
	require.NoError(t, failure(other.Compact(ctx, moved.branch(t), "alive")))
	other.ok(t, "push", "s3://"+rig.Bucket+"/fresh/alive", "--tag", "alive")
	alive := storedUnder(t, f.store, "fresh/")
	t.Logf("the store had %d bytes, has %d after a collection, and %d are alive", before, after, alive)
	require.LessOrEqual(t, float64(after), 1.2*float64(alive))
}
