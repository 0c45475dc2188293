package e2e

import (
	"fmt"
	"os"
	"path/filepath"
	"strings"
	"syscall"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/forkd/forkd/bridge/api"
	"github.com/forkd/forkd/core/base/fsutil"
	"github.com/forkd/forkd/core/base/host"
	"github.com/forkd/forkd/core/base/testenv"
	"github.com/forkd/forkd/core/errdefs"
)

// newUpgradableDir runs QEMU through a script, which upgrade replaces as a package manager would. The new QEMU
// is FORKD_TEST_NEWER_QEMU, or else the old one under another version number.
func newUpgradableDir(t *testing.T) (d *daemon, upgrade func()) {
	testenv.RequireHypervisor(t, "qemu")
	qemu, err := host.FindProgram("", "qemu-system-x86_64")
	require.NoError(t, err)
	script := filepath.Join(t.TempDir(), "qemu")
	install := func(body string) {
		require.NoError(t, fsutil.WriteFile(script, []byte("#!/bin/sh\n"+body+` "$@"`+"\n"), 0o755))
	}
	install("exec " + qemu)
	return newDir(t, "FORKD_QEMU="+script, "FORKD_JAIL=false", allowTenants), func() {
		if newer := os.Getenv("FORKD_TEST_NEWER_QEMU"); newer != "" {
			install("exec " + newer)
		} else {
			install(fmt.Sprintf("[ \"$1\" != --version ] || exec echo QEMU emulator version 99.0.0\nexec %s", qemu))
		}
	}
}

func TestUpgradeOfQEMULosesNoFile(t *testing.T) {
	testenv.Slow(t)
	testenv.NotInLab(t)
	d, upgrade := newUpgradableDir(t)
	require.NoError(t, d.serve())
	asleep, awake := d.one(t), d.writesLate(t)
	branch := asleep.branch(t)
	asleep.do(t, d.Pause)
	awake.note(t, "six")

	upgrade()
	require.ErrorContains(t, failure(d.Spawn(within(t), api.SpawnRequest{SnapshotTag: "python"})), "restart the daemon")
	d.signal(t, syscall.SIGTERM)
	require.NoError(t, d.serve())
	require.ErrorIs(t, failure(d.Resume(within(t), asleep.ID)), errdefs.Conflict)

	t.Run("the default snapshot is remade, with progress", func(t *testing.T) {
		result := d.forkd("run", "--", "echo", "hello")
		require.Equal(t, "hello\n", result.stdout, result.stderr)
		require.Contains(t, result.stderr, "remaking python")
	})
	t.Run("a sandbox on the old VMM is recorded with that", func(t *testing.T) {
		late := awake.branchWith(t, api.BranchRequest{})
		require.False(t, late.Bootable)
		require.Equal(t, strings.Replace(d.listed(t, branch).Warning, branch, late.Tag, 1), late.Warning)
		d.boot(t, late.Tag).requireNote(t, "six")
	})
}

// FORKD_TEST_RELEASE has the programs of the last release.
func TestDataDirectoryOfTheLastReleaseOpensWhole(t *testing.T) {
	testenv.Slow(t)
	testenv.NotInLab(t)
	if !fsutil.Exists(os.Getenv("FORKD_TEST_RELEASE") + "/forkd") {
		testenv.Missing(t, "it needs the last release, which `make test-all` builds")
	}
	d, upgrade := newUpgradableDir(t)
	d.program = os.Getenv("FORKD_TEST_RELEASE") + "/forkd"
	require.NoError(t, os.RemoveAll(d.dir))
	require.NoError(t, testenv.LinkAssets(d.dir))
	d.ok(t, "setup")
	require.NoError(t, d.serve())
	d.buildApp(t)
	mount := d.newVolume(t)
	created, err := d.CreateTenant(within(t), api.TenantRequest{Name: "team"})
	require.NoError(t, err)
	tenants := d.as(t, created.Token).one(t)
	tenants.eval(t, "mine = 7")
	tenants.do(t, tenants.daemon.Pause)
	asleep, toBoot, awake := d.mounting(t, 1, mount)[0], d.writesLate(t), d.writesLate(t)
	asleep.eval(t, "kept = 1; open('/data/shared', 'w').write('on the volume')")
	asleep.do(t, d.Pause)
	toBoot.note(t, "one")
	toBoot.eval(t, "kept = 2")
	branch := toBoot.branch(t)
	toBoot.note(t, "two")
	toBoot.do(t, d.Pause)
	awake.note(t, "six")

	d.signal(t, syscall.SIGTERM)
	d.program = ""
	require.NoError(t, d.serve())
	d.childOf(t, "app").requireApp(t)
	require.True(t, d.listed(t, "python").Stale, "its agent would leave children twins")
	require.NoError(t, failure(d.CreateSnapshot(within(t), api.SnapshotRequest{Tag: "tls", From: "python", Warm: "import ssl; ssl.RAND_bytes(1)"})))
	pair := d.spawnFrom(t, "tls", api.ChildOptions{N: new(2)})
	require.NotEqual(t, pair[0].eval(t, "ssl.RAND_bytes(16)"), pair[1].eval(t, "ssl.RAND_bytes(16)"))
	require.False(t, d.listed(t, "python").Stale || d.listed(t, "tls").Stale)
	require.Equal(t, "2", d.childOf(t, branch).eval(t, "kept"))
	require.Equal(t, "(1, 'on the volume')", asleep.eval(t, "kept, open('/data/shared').read()"))
	require.Equal(t, "on the volume", d.volumeText(t, mount, "shared"))
	tenants.daemon = d.as(t, created.Token)
	require.Equal(t, "7", tenants.eval(t, "mine"))
	require.Empty(t, toBoot.do(t, d.Restart).Warning)
	toBoot.requireNote(t, "two")
	d.boot(t, branch).requireNote(t, "one")
	require.Contains(t, d.boot(t, "app").Warning, "did not record `warm` and `start`")

	upgrade()
	d.signal(t, syscall.SIGTERM)
	require.NoError(t, d.serve())
	require.Equal(t, "3", d.one(t).eval(t, "int(np.arange(3).sum())"))
	require.ErrorContains(t, failure(d.Spawn(within(t), api.SpawnRequest{SnapshotTag: "app"})), "build it again")
	require.False(t, awake.branchWith(t, api.BranchRequest{}).Bootable)
	require.Contains(t, d.boot(t, branch).Warning, "may be behind")
	awake.do(t, d.Restart)
	awake.requireNote(t, "six")
}
