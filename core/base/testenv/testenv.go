// Package testenv gives tests on real VMs what `make test` has prepared. It is for tests alone.
package testenv

import (
	"cmp"
	"errors"
	"fmt"
	"net"
	"os"
	"path/filepath"
	"strings"
	"sync"
	"testing"
)

// Assets returns the data directory that holds the built kernel and image.
func Assets() string { return os.Getenv("FORKD_TEST_ASSETS") }

// Program returns the path of one of forkd's built programs.
func Program(name string) string { return filepath.Join(os.Getenv("FORKD_TEST_BIN"), name) }

// ErrUnprepared means that the tests were not started by `make test`.
var ErrUnprepared = errors.New("it runs real VMs, and needs what `make test` prepares")

// Check says why tests on real VMs cannot run, if so. It looks once, before any test has made interfaces of its own.
var Check = sync.OnceValue(func() error {
	if Assets() == "" || os.Getenv("FORKD_TEST_BIN") == "" {
		return ErrUnprepared
	}
	interfaces, err := net.Interfaces()
	for _, found := range interfaces {
		// The devices of the backend netns lead to guests.
		if found.Flags&net.FlagUp != 0 && found.Flags&net.FlagLoopback == 0 && !strings.HasPrefix(found.Name, "forkd") {
			return fmt.Errorf("the interface %s could lead out: run these tests under .ci/offline", found.Name)
		}
	}
	return err
})

// Missing ends a test that lacks something which `make test` installs. It fails there, and skips in a plain `go test`.
func Missing(t testing.TB, reason any) {
	t.Helper()
	if os.Getenv("FORKD_TEST_STRICT") != "" {
		t.Fatal(reason)
	}
	t.Skip(reason)
}

// RequireVMs ends the test if nothing was prepared, and fails it if it could reach a network.
func RequireVMs(t testing.TB) {
	t.Helper()
	if err := Check(); errors.Is(err, ErrUnprepared) {
		Missing(t, err)
	} else if err != nil {
		t.Fatal(err)
	}
}

// Hypervisor names the backend under test. `make test` makes one pass for each.
func Hypervisor() string { return cmp.Or(os.Getenv("FORKD_TEST_HYPERVISOR"), "qemu") }

// RequireHypervisor is RequireVMs for a test that belongs to one backend's pass.
func RequireHypervisor(t testing.TB, name string) {
	t.Helper()
	RequireVMs(t)
	if Hypervisor() != name {
		t.Skipf("it runs in the pass for %s", name)
	}
}

// All reports whether this is `make test-all`.
func All() bool { return os.Getenv("FORKD_TEST_ALL") != "" }

// Slow leaves the test to `make test-all`.
func Slow(t testing.TB) {
	t.Helper()
	if !All() {
		t.Skip("slow: `make test-all` runs it")
	}
	WithoutRaceDetector(t)
}

// WithoutRaceDetector is for a test that moves much data, which the detector slows tenfold. It applies to the programs that the test starts.
func WithoutRaceDetector(t testing.TB) {
	if plain := os.Getenv("FORKD_TEST_PLAIN_BIN"); plain != "" {
		t.Setenv("FORKD_TEST_BIN", plain)
	}
}

// InLab reports whether the test runs inside forkd-lab, where it may change the machine's settings.
func InLab() bool {
	name, _ := os.Hostname()
	return name == "forkd-lab"
}

// SlowInLab is Slow where all takes five times as long, for a test that has little to do with the hypervisor.
func SlowInLab(t testing.TB) {
	t.Helper()
	RequireVMs(t)
	if InLab() {
		Slow(t)
	}
}

// LinkAssets gives a data directory the kernel and the images without copying them.
func LinkAssets(dataDir string) error {
	// The images of templates are in a directory of their own, which the lab does not get.
	templates := filepath.Join(Assets(), "..", "templates")
	for _, dir := range []string{"assets", "blobs"} {
		to := filepath.Join(dataDir, dir)
		if err := errors.Join(os.MkdirAll(to, 0o700), linkFiles(filepath.Join(Assets(), dir), to)); err != nil {
			return err
		}
		if err := linkFiles(filepath.Join(templates, dir), to); err != nil && !errors.Is(err, os.ErrNotExist) {
			return err
		}
	}
	return nil
}

func linkFiles(from, to string) error {
	entries, err := os.ReadDir(from)
	for _, entry := range entries {
		if entry.Type().IsRegular() {
			if err := os.Symlink(filepath.Join(from, entry.Name()), filepath.Join(to, entry.Name())); err != nil && !errors.Is(err, os.ErrExist) {
				return err
			}
		}
	}
	return err
}

// StackImage returns the tar of a root file system with PostgreSQL, Redis, Python and systemd.
func StackImage(t testing.TB) string { return prepared(t, "../templates/stack.tar") }

// HostImage returns the tar of a stock Debian 13 server's root file system.
func HostImage(t testing.TB) string { return prepared(t, "../templates/host.tar") }

// BareAssets returns a data directory that was set up without Debian's tools on the host.
func BareAssets(t testing.TB) string { return prepared(t, "../bare") }

// BusyBox returns the path of a static one.
func BusyBox(t testing.TB) string { return prepared(t, "busybox") }

func prepared(t testing.TB, name string) string {
	t.Helper()
	path := filepath.Join(Assets(), name)
	if _, err := os.Stat(path); err != nil {
		Missing(t, err)
	}
	return path
}

// NotInLab is for a test that has nothing to do with the hypervisor, and would be slow there.
func NotInLab(t testing.TB) {
	t.Helper()
	RequireVMs(t)
	if InLab() {
		t.Skip("the pass outside the lab covers it")
	}
}
