package e2e

import (
	"bytes"
	"path/filepath"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/forkd/forkd/bridge/api"
	"github.com/forkd/forkd/core/errdefs"
)

func tenantVolumes(t *testing.T, d *daemon) {
	owner, ctx := d.newTenant(t, "with-volumes", api.Quota{MaxDiskMiB: new(int64(64))}), within(t)
	admins, own := d.newVolume(t), owner.newVolume(t)
	for class, mount := range map[errdefs.Class]api.Mount{errdefs.NotFound: admins, errdefs.Forbidden: {HostPath: t.TempDir(), Path: "/data"}} {
		_, err := owner.Spawn(ctx, api.SpawnRequest{SnapshotTag: "python", ChildOptions: api.ChildOptions{Volumes: []api.Mount{mount}}})
		assert.ErrorIs(t, err, class)
	}

	guest := owner.mounting(t, 1, own)[0]
	guest.eval(t, "file = open('/data/counted', 'wb'); file.truncate(40 << 20)")
	assert.Greater(t, owner.usage(t).DiskBytes, int64(40*mebibyte))
	assert.Contains(t, text(guest.tryEval(t, "file.truncate(70 << 20)").Error), "quota exceeded")
	assert.ErrorIs(t, owner.VolumeFiles(own.Name).Write(ctx, "large", 0, bytes.NewReader(make([]byte, 25*mebibyte))), errdefs.OverQuota)
	_, err := owner.CloneVolume(ctx, own.Name, "copy")
	assert.ErrorIs(t, err, errdefs.OverQuota)

	counted := filepath.Join(d.dir, "volumes", "*", "counted")
	before, _ := filepath.Glob(counted)
	require.NoError(t, d.DeleteTenant(ctx, "with-volumes"))
	after, _ := filepath.Glob(counted)
	assert.Len(t, before, 1)
	assert.Empty(t, after)
}
