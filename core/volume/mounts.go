package volume

import (
	"cmp"
	"context"
	"hash/fnv"
	"os"
	"path"
	"path/filepath"
	"slices"
	"strings"

	"github.com/forkd/forkd/core/errdefs"
	"github.com/forkd/forkd/core/guest"
	"github.com/forkd/forkd/core/guest/wire"
	"github.com/forkd/forkd/core/tenant"
)

const maxMounts = 16

// guestOwn are the directories that a guest cannot do without.
var guestOwn = []string{"/proc", "/sys", "/dev", "/run/forkd"}

// Mount is a volume or a host directory in a sandbox. It belongs to the sandbox and its forks, and never to a snapshot.
type Mount struct {
	// Either Name or HostPath is set.
	Name     string `json:"name,omitempty"`
	HostPath string `json:"host_path,omitempty"`
	Path     string `json:"path"`
	ReadOnly bool   `json:"read_only,omitempty"`
	// Volume is the id behind Name, which Resolve sets.
	Volume string `json:"volume,omitempty"`
}

func (m Mount) source() string { return cmp.Or(m.Volume, m.HostPath) }

// key is the same in a snapshot's child if that mounts the same thing in the same place.
func (m Mount) key() uint64 {
	hash := fnv.New64a()
	hash.Write([]byte(m.source() + "\x00" + m.Path))
	return hash.Sum64()
}

func within(name, dir string) bool {
	return name == dir || strings.HasPrefix(name, strings.TrimSuffix(dir, "/")+"/")
}

func overlap(a, b string) bool { return within(a, b) || within(b, a) }

// Resolve checks the mounts that the caller asks for, in a sandbox of owner's.
func (m *Manager) Resolve(ctx context.Context, owner string, asked []Mount) ([]Mount, error) {
	if len(asked) > maxMounts {
		return nil, errdefs.Invalid.Errorf("volumes has %d entries, and a sandbox may mount %d", len(asked), maxMounts)
	}
	var mounts []Mount
	for _, mount := range asked {
		if err := guest.CheckPath("volumes: path", mount.Path); err != nil {
			return nil, err
		}
		mount.Path = path.Clean(mount.Path)
		if !path.IsAbs(mount.Path) {
			return nil, errdefs.Invalid.Errorf("volumes: the path %.300q is not absolute", mount.Path)
		} else if slices.ContainsFunc(guestOwn, func(own string) bool { return overlap(own, mount.Path) }) {
			return nil, errdefs.Invalid.Errorf("volumes: %.300q cannot be mounted on: the guest needs %s", mount.Path, strings.Join(guestOwn, ", "))
		} else if at := slices.IndexFunc(mounts, func(other Mount) bool { return overlap(other.Path, mount.Path) }); at >= 0 {
			return nil, errdefs.Invalid.Errorf("volumes: the paths %.300q and %.300q overlap", mounts[at].Path, mount.Path)
		}
		if err := m.resolveSource(ctx, owner, &mount); err != nil {
			return nil, err
		}
		mounts = append(mounts, mount)
	}
	return mounts, nil
}

func (m *Manager) resolveSource(ctx context.Context, owner string, mount *Mount) error {
	if (mount.Name == "") == (mount.HostPath == "") {
		return errdefs.Invalid.Errorf("volumes: the entry for %.300q needs either a name or a host_path", mount.Path)
	}
	if mount.Name != "" {
		f, err := m.find(owner, mount.Name)
		if err == nil {
			mount.Volume = f.ID
		}
		return err
	}
	if err := tenant.RequireAdmin(ctx, "a host directory"); err != nil {
		return err
	}
	resolved, err := filepath.EvalSymlinks(mount.HostPath)
	if info, statErr := os.Stat(resolved); !filepath.IsAbs(mount.HostPath) || err != nil || statErr != nil || !info.IsDir() {
		return errdefs.Invalid.Errorf("volumes: host_path %.300q is not the absolute path of a directory on the daemon's host", mount.HostPath)
	}
	data, err := filepath.EvalSymlinks(m.parts.DataDir)
	if err == nil && overlap(resolved, data) {
		return errdefs.Invalid.Errorf("volumes: host_path %.300q would show the guest forkd's data directory, %s", mount.HostPath, data)
	}
	mount.HostPath = resolved
	return err
}

// Hold keeps the mounts' volumes from being deleted until release is called.
func (m *Manager) Hold(mounts []Mount) (release func(), err error) {
	var held []*directory
	release = func() {
		for _, f := range held {
			m.release(f)
		}
	}
	for _, mount := range mounts {
		f, err := m.hold(mount)
		if err != nil {
			release()
			return nil, err
		}
		held = append(held, f)
	}
	return release, nil
}

func (m *Manager) hold(mount Mount) (*directory, error) {
	m.mu.Lock()
	defer m.mu.Unlock()
	f := m.directories[mount.source()]
	if f == nil && mount.HostPath == "" {
		return nil, notFound(mount.Name)
	} else if f == nil {
		f = &directory{dir: mount.HostPath, open: map[uint64]int{}}
		m.directories[mount.HostPath] = f
	}
	f.holds++
	return f, nil
}

func (m *Manager) release(f *directory) {
	m.mu.Lock()
	defer m.mu.Unlock()
	if f.holds--; f.holds == 0 && f.isHost() {
		delete(m.directories, f.dir)
	}
}

// MountIn mounts them in a guest that was just renewed, where their calls wait for Follow.
// woken says that the guest still has its locks.
func MountIn(ctx context.Context, client *guest.Client, mounts []Mount, woken bool) error {
	if len(mounts) == 0 {
		return nil
	}
	request := &wire.Mounts{KeepLocks: woken}
	for _, mount := range mounts {
		request.Mounts = append(request.Mounts, &wire.Mount{Key: mount.key(), Path: mount.Path, ReadOnly: mount.ReadOnly, Label: cmp.Or(mount.Name, "host")})
	}
	return client.Mount(ctx, request)
}
