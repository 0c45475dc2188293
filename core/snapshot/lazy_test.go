package snapshot

import (
	"os"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/forkd/forkd/core/errdefs"
	"github.com/forkd/forkd/core/snapshot/objstore"
	"github.com/forkd/forkd/core/snapshot/transfer"
)

func TestALazyLayerOfFormatOneIsReadWhole(t *testing.T) {
	s := &lazyLayers{dir: t.TempDir()}
	const golden = `{"format": 1, "layer": "layer-1", "file": {"sha256": "aa", "index": {"sha256": "bb", "size": 3}},
"from": {"url": "s3://a/b", "access": {"endpoint": "e", "region": "r", "key": "k", "secret": "s", "token": "t", "instance_role": true}}}`
	require.NoError(t, os.WriteFile(s.recordOf("layer-1"), []byte(golden), 0o600))
	all, err := s.recorded()
	require.NoError(t, err)
	require.Equal(t, []*lazyLayer{{
		Format: 1, Layer: "layer-1", File: transfer.File{SHA256: "aa", Index: objstore.Object{SHA256: "bb", Size: 3}},
		From: Transfer{URL: "s3://a/b", Access: objstore.Access{Endpoint: "e", Region: "r", Key: "k", Secret: "s", Token: "t", InstanceRole: true}},
	}}, all)

	require.NoError(t, os.WriteFile(s.recordOf("layer-2"), []byte(`{"format": 2}`), 0o600))
	_, err = s.recorded()
	require.ErrorIs(t, err, errdefs.Unsupported)
}
