package snapshot

import (
	"context"
	"errors"
	"os"
	"path/filepath"
	"sync"
	"testing"
	"testing/synctest"
	"time"

	"github.com/stretchr/testify/require"
	"google.golang.org/grpc"

	"github.com/forkd/forkd/core/base/reconcile"
	"github.com/forkd/forkd/core/errdefs"
	"github.com/forkd/forkd/core/image"
	"github.com/forkd/forkd/core/plugin/storage"
	"github.com/forkd/forkd/core/tenant"
	"github.com/forkd/forkd/core/vm/backend"
)

// fakeStorage keeps only the ids of layers.
type fakeStorage struct {
	storage.StorageClient
	layers, unremovable sync.Map
}

func (f *fakeStorage) has(id string) bool {
	_, found := f.layers.Load(id)
	return found
}

func (f *fakeStorage) AddLayer(_ context.Context, request *storage.AddLayerRequest, _ ...grpc.CallOption) (*storage.Done, error) {
	f.layers.Store(request.GetId(), true)
	return &storage.Done{}, nil
}

func (*fakeStorage) PersistLayers(context.Context, *storage.Chain, ...grpc.CallOption) (*storage.Done, error) {
	return &storage.Done{}, nil
}

func (f *fakeStorage) RemoveLayer(_ context.Context, request *storage.Layer, _ ...grpc.CallOption) (*storage.Done, error) {
	if _, fails := f.unremovable.Load(request.GetId()); fails {
		return nil, errors.New("the layer is busy")
	}
	f.layers.Delete(request.GetId())
	return &storage.Done{}, nil
}

// onFakeStorage runs a test with a fake clock.
func onFakeStorage(t *testing.T, test func(context.Context, *testing.T, *Catalog, *fakeStorage)) {
	synctest.Test(t, func(t *testing.T) {
		dir, fake, set, reconciler := t.TempDir(), &fakeStorage{}, &backend.Set{}, reconcile.New()
		defer reconciler.Close()
		set.Storage.Client = fake
		images, err := image.Open(dir)
		require.NoError(t, err)
		c, err := Open(Options{Dir: filepath.Join(dir, "snapshots"), Backends: set, Images: images, Reconciler: reconciler})
		require.NoError(t, err)
		defer c.Close()
		test(tenant.As(t.Context(), tenant.Admin), t, c, fake)
	})
}

// publish gives a tag to a snapshot with one layer, and returns its id.
func publish(ctx context.Context, t *testing.T, c *Catalog, tag, layer string) string {
	manifest, err := parseManifest(goldenManifest(t), "golden")
	require.NoError(t, err)
	d, err := c.NewDraft(ctx, Naming{Tag: tag, Replace: true}, Charged)
	require.NoError(t, err)
	defer d.Close(ctx, nil)
	require.NoError(t, errors.Join(os.WriteFile(d.StatePath(), nil, 0o600), d.addLayerAs(ctx, layer, d.LayerDir())))
	_, err = d.Publish(ctx, Manifest{Machine: manifest.Machine, Layers: []string{layer}})
	require.NoError(t, err)
	return d.id
}

func TestAFailedEraseIsRetriedAndSparesWhatWasAddedAgain(t *testing.T) {
	onFakeStorage(t, func(ctx context.Context, t *testing.T, c *Catalog, fake *fakeStorage) {
		for _, name := range []string{"gone", "back"} {
			publish(ctx, t, c, name, name)
			fake.unremovable.Store(name, true)
			require.NoError(t, c.Delete(ctx, name, Refuse))
			require.True(t, fake.has(name))
		}
		publish(ctx, t, c, "again", "back")
		fake.unremovable.Clear()
		time.Sleep(time.Hour)
		require.False(t, fake.has("gone"))
		require.True(t, fake.has("back"))
	})
}

func TestAReplacedTagIsAcquiredWhileTheOldManifestAwaitsItsWrite(t *testing.T) {
	onFakeStorage(t, func(ctx context.Context, t *testing.T, c *Catalog, fake *fakeStorage) {
		old := publish(ctx, t, c, "tag", "old")
		endWrite := c.files.Acquire(old)
		go publish(ctx, t, c, "tag", "new")
		synctest.Wait()
		acquired, err := c.Acquire(ctx, "tag")
		require.NoError(t, err)
		require.Equal(t, []string{"new"}, acquired.Layers)
		require.True(t, fake.has("old"), "its manifest on disk still has the tag")

		endWrite()
		synctest.Wait()
		require.False(t, fake.has("old"))
		require.NoDirExists(t, c.directory(old))
	})
}

func TestAFailedWriteKeepsADeletedTagAndIsRetriedForAReplacedOne(t *testing.T) {
	onFakeStorage(t, func(ctx context.Context, t *testing.T, c *Catalog, _ *fakeStorage) {
		dir := c.directory(publish(ctx, t, c, "tag", "old"))
		_, err := c.Acquire(ctx, "tag")
		require.NoError(t, err)
		require.NoError(t, os.Rename(dir, dir+".away"))
		require.Error(t, c.Delete(ctx, "tag", Refuse))
		require.True(t, c.Has(ctx, "tag"))

		publish(ctx, t, c, "tag", "new")
		require.NoError(t, os.Rename(dir+".away", dir))
		time.Sleep(time.Hour)
		stored, err := readManifest(dir)
		require.NoError(t, err)
		require.Empty(t, stored.Tag)
		require.NoError(t, c.Delete(ctx, "tag", Refuse))
		require.ErrorIs(t, c.Delete(ctx, "tag", Refuse), errdefs.NotFound)
	})
}

func TestAllChildrenOfASnapshotShareOnePatchBudget(t *testing.T) {
	onFakeStorage(t, func(ctx context.Context, t *testing.T, c *Catalog, _ *fakeStorage) {
		c.PatchBytes = 1000
		first, second := publish(ctx, t, c, "first", "a"), publish(ctx, t, c, "second", "b")
		require.EqualValues(t, 1000, c.patchBudget(first, 1))
		require.EqualValues(t, 100, c.patchBudget(first, 9))
		require.EqualValues(t, 100, c.patchBudget(first, 0), "a long batch asks again for the same children")
		require.EqualValues(t, 500, c.patchBudget(second, 2))
	})
}
