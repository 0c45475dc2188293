package snapshot

import (
	"bytes"
	"os"
	"path/filepath"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/forkd/forkd/core/base/store"
	"github.com/forkd/forkd/core/errdefs"
	"github.com/forkd/forkd/core/image"
	"github.com/forkd/forkd/core/layer"
	"github.com/forkd/forkd/core/tenant"
	"github.com/forkd/forkd/core/vm"
)

const blobBytes = 2 << 20

// foreignPack is that of an empty machine whose kernel and image no other data directory has.
func foreignPack(t *testing.T) (pack []byte, blob image.Digest) {
	c, ctx, path := newRig(t, "files", 0).catalog, tenant.As(t.Context(), tenant.Admin), filepath.Join(t.TempDir(), "blob")
	require.NoError(t, os.WriteFile(path, bytes.Repeat([]byte{1}, blobBytes), 0o600))
	blob, err := c.Images.Import(ctx, path)
	require.NoError(t, err)
	d, err := c.NewDraft(ctx, Naming{Tag: "foreign"}, Charged)
	require.NoError(t, err)
	defer d.Close(ctx, nil)
	for _, part := range layer.Parts {
		require.NoError(t, layer.Create(filepath.Join(d.LayerDir(), string(part)), minMemoryMiB<<20, func(*os.File) error { return nil }))
	}
	_, err = layer.Finish(d.LayerDir(), nil, nil)
	require.NoError(t, err)
	require.NoError(t, os.WriteFile(d.StatePath(), []byte("state"), 0o600))
	id, err := d.AddLayer(ctx, d.LayerDir())
	require.NoError(t, err)
	machine := vm.Machine{VCPUs: 1, MemoryMiB: minMemoryMiB, DiskMiB: minMemoryMiB, Kernel: blob, Initramfs: blob, Image: blob}
	manifest, err := d.Commit(ctx, Manifest{Layers: []string{id}, Machine: machine, Hypervisor: c.Platform()}, true)
	require.NoError(t, err)
	var packed bytes.Buffer
	require.NoError(t, c.Transfers.Pack(ctx, manifest, &packed))
	return packed.Bytes(), blob
}

func TestTenantPaysForWhatItsPackBringsUntilThatIsGone(t *testing.T) {
	pack, blob := foreignPack(t)
	records, err := store.Open(filepath.Join(t.TempDir(), "store.db"))
	require.NoError(t, err)
	defer records.Close()
	c, ctx := newRig(t, "files", 0).catalog, tenant.As(t.Context(), "a")
	c.Tenants, err = tenant.Open(records)
	require.NoError(t, err)
	c.ledger.tenants = c.Tenants
	_, _, err = c.Tenants.Create("a", tenant.Settings{Quota: tenant.Quota{DiskMiB: new(int64(1))}})
	require.NoError(t, err)

	_, err = c.Transfers.Unpack(ctx, "", false, bytes.NewReader(pack))
	require.ErrorIs(t, err, errdefs.OverQuota)
	require.False(t, c.Images.Has(blob))
	_, err = c.Tenants.Update("a", func(s *tenant.Settings) { s.Quota.DiskMiB = new(int64(3)) })
	require.NoError(t, err)
	_, err = c.Transfers.Unpack(ctx, "", false, bytes.NewReader(pack))
	require.NoError(t, err)
	_, err = c.Compact(ctx, "foreign", "copy")
	require.NoError(t, err)
	used := c.Tenants.DiskBytes("a")
	require.InEpsilon(t, blobBytes, used, 0.05, "the blob counts once")

	options := c.Options
	options.Tenants, err = tenant.Open(records)
	require.NoError(t, err)
	c, err = Open(options)
	require.NoError(t, err)
	defer c.Close()
	require.NoError(t, c.Sweep(t.Context()))
	require.Equal(t, used, c.Tenants.DiskBytes("a"), "the next daemon counts the same")

	require.NoError(t, c.Delete(ctx, "foreign", Keep))
	require.True(t, c.Images.Has(blob))
	require.NoError(t, c.EraseOwned(ctx))
	require.False(t, c.Images.Has(blob))
	require.Zero(t, c.Tenants.DiskBytes("a"))
}
