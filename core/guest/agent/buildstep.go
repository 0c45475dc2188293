package agent

import (
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path"
	"slices"

	"golang.org/x/sys/unix"

	"github.com/forkd/forkd/core/guest/wire"
)

// buildStep is what has been set up around a Dockerfile's RUN.
type buildStep struct{ undo []func() error }

func (b *buildStep) later(undo func() error) { b.undo = append(b.undo, undo) }

// begin needs an end, even if it fails.
func (b *buildStep) begin(step *wire.BuildStep) error {
	// Docker drops a step's edits of these.
	for name := range editableFiles {
		own, link := path.Join(identityDir, name), path.Join("/etc", name)
		content, err := os.ReadFile(own)
		if err != nil {
			return err
		}
		b.later(func() error {
			_ = errors.Join(os.Remove(link), os.Symlink(own, link)) // the step may have removed /etc
			return os.WriteFile(own, content, 0o644)
		})
	}
	for _, m := range append([]*wire.StepMount{{Target: "/dev/shm"}}, step.GetMounts()...) {
		if err := b.mount(m); err != nil {
			return fmt.Errorf("mounting %s: %w", m.GetTarget(), err)
		}
	}
	return nil
}

func (b *buildStep) mount(m *wire.StepMount) (err error) {
	source, kind, flags := m.GetSource(), "", uintptr(unix.MS_BIND)
	if m.Content != nil {
		if source, err = b.writeSecret(m); err != nil {
			return err
		}
	}
	isDir := true
	if source == "" {
		source, kind, flags = "tmpfs", "tmpfs", noDevices
	} else if info, err := os.Stat(source); err != nil {
		return err
	} else {
		isDir = info.IsDir()
	}
	if err := b.makeMountPoint(m.GetTarget(), isDir); err != nil {
		return err
	}
	if err := unix.Mount(source, m.GetTarget(), kind, flags, ""); err != nil {
		return err
	}
	b.later(func() error { return unix.Unmount(m.GetTarget(), unix.MNT_DETACH) })
	if m.GetReadOnly() {
		return unix.Mount("", m.GetTarget(), "", unix.MS_REMOUNT|unix.MS_BIND|unix.MS_RDONLY, "")
	}
	return nil
}

func (b *buildStep) writeSecret(m *wire.StepMount) (string, error) {
	file, err := os.CreateTemp(identityDir, "secret-")
	if err != nil {
		return "", err
	}
	b.later(func() error { return os.Remove(file.Name()) })
	_, err = file.Write(m.GetContent())
	return file.Name(), errors.Join(err, file.Chown(int(m.GetUid()), int(m.GetGid())), unix.Fchmod(int(file.Fd()), m.GetMode()), file.Close())
}

// makeMountPoint removes afterwards what it had to make, unless the step has put something there.
func (b *buildStep) makeMountPoint(name string, isDir bool) (err error) {
	if _, err := os.Stat(name); !errors.Is(err, fs.ErrNotExist) {
		return err
	}
	if err := b.makeMountPoint(path.Dir(name), true); err != nil {
		return err
	}
	if isDir {
		err = os.Mkdir(name, 0o755)
	} else {
		err = os.WriteFile(name, nil, 0o644)
	}
	if err == nil {
		b.later(func() error { _ = os.Remove(name); return nil })
	}
	return err
}

func (b *buildStep) end() (err error) {
	for _, undo := range slices.Backward(b.undo) {
		err = errors.Join(err, undo())
	}
	return err
}
