package integration

import (
	"os"
	"path/filepath"
	"strings"
	"testing"

	v1 "github.com/google/go-containerregistry/pkg/v1"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/forkd/forkd/bridge/api"
	"github.com/forkd/forkd/cmd/forkd/internal/daemontest"
	"github.com/forkd/forkd/core/base/fsutil"
	"github.com/forkd/forkd/core/image/oci/ocitest"
)

// A registry listens on a real socket, so these tests run outside a bubble.

var registryAccess = &api.StoreAccess{Key: ocitest.Username, Secret: ocitest.Password}

func TestPushAndPullWithARegistry(t *testing.T) {
	registry, docker := ocitest.NewRegistry(t), t.TempDir()
	t.Setenv("DOCKER_CONFIG", docker)
	url, from := "oci://"+registry.Host+"/team/noisy:v1", newTerminal(t)
	source := from.Start()
	noise := source.Sh("noise 100000 >/noise; cat /noise")
	source.Branch("noisy")
	from.exitsWith(1, "credentials are wrong or missing", "push", url, "--tag", "noisy")
	require.NoError(t, fsutil.WriteJSON(filepath.Join(docker, "config.json"), map[string]any{
		"auths": map[string]any{registry.Host: map[string]string{"username": ocitest.Username, "password": ocitest.Password}},
	}))
	from.ok("push", url, "--tag", "noisy")
	again, err := from.Push(t.Context(), "noisy", api.PushRequest{URL: url + "b", Access: registryAccess}, nil)
	require.NoError(t, err)
	assert.Zero(t, again.MovedBytes)

	// This host has not even the kernel.
	to := daemontest.New(t, func(d *daemon) {
		for _, dir := range []string{"snapshots", "layers", "blobs"} {
			require.NoError(t, os.RemoveAll(filepath.Join(d.Config.DataDir, dir)))
		}
	})
	var last api.TransferEvent
	pulled, err := to.Pull(t.Context(), api.PullRequest{URL: url, Access: registryAccess, Tag: "copy"}, func(now api.TransferEvent) {
		assert.GreaterOrEqual(t, now.DoneBytes, last.DoneBytes)
		last = now
	})
	require.NoError(t, err)
	assert.Equal(t, pulled.TotalBytes, pulled.DoneBytes)
	for _, cold := range []bool{false, true} {
		assert.True(t, noise == to.StartFrom("copy", api.ChildOptions{Cold: cold}).Sh("cat /noise"))
	}
}

func TestPullRemakesASnapshotOfAnotherHost(t *testing.T) {
	t.Parallel()
	d, other := daemontest.New(t), daemontest.New(t, onAnotherCPU)
	buildApp(t, d)
	url := "oci://" + ocitest.NewRegistry(t).Host + "/team/app:v1"
	require.NoError(t, failure(d.Push(t.Context(), "app", api.PushRequest{URL: url, Access: registryAccess}, nil)))
	require.NoError(t, failure(other.Pull(t.Context(), api.PullRequest{URL: url, Access: registryAccess}, nil)))
	assert.Equal(t, []any{false, 1}, []any{summaryOf(t, other, "app").Stale, other.Calls("Hypervisor.Boot")})
	requireApp(t, other.StartFrom("app"))
}

func TestTheHostIsTheAdministrators(t *testing.T) {
	t.Parallel()
	const build, alone = "POST /v1/snapshots", "for the administrator alone"
	d, registry, file := daemontest.New(t), ocitest.NewRegistry(t), filepath.Join(t.TempDir(), "file")
	require.NoError(t, os.WriteFile(file, []byte("the host's"), 0o600))
	reference := registry.Push(t, "team/app:1", ocitest.Image(t, v1.Config{}, ocitest.Layer(t, ocitest.Tar(t, ocitest.File("a", "a")))))
	login := `","registry_auth":{"username":"` + ocitest.Username + `","password":"` + ocitest.Password + `"}}`
	assertRefusals(t, d.NewTenant("plain", api.Quota{}), []refusal{
		{build, `{"tag":"new","rootfs":"` + file + `-absent"}`, 403, alone},
		{build, `{"tag":"new","kernel":"` + file + `"}`, 403, alone},
		{build, `{"tag":"new","image":"` + reference + login, 403, alone},
		{build, `{"tag":"new","image":"` + strings.Replace(reference, "127.0.0.1", "localhost", 1) + login, 403, alone},
		{"POST /v1/sandboxes/sb-0/ports", `{"port":80,"host_addr":"127.0.0.1:0"}`, 403, alone},
		{"POST /v1/sandboxes", `{"snapshot_tag":"python","network":{"allow":["192.168.77.7"]}}`, 403, "only the administrator can widen"},
		{"DELETE /v1/snapshots/python?force=true", ``, 403, "read-only"},
	}...)
	assert.Zero(t, registry.BlobBytes.Load())
}
