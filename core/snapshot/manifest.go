// Package snapshot keeps the saved machines: memory, device state and disk
// from one instant, immutable, and valid only once the manifest is in place.
package snapshot

import (
	"errors"
	"path/filepath"
	"regexp"
	"time"

	"github.com/forkd/forkd/core/backend"
	"github.com/forkd/forkd/core/errdefs"
	"github.com/forkd/forkd/core/fsutil"
	"github.com/forkd/forkd/core/guest/wire"
	"github.com/forkd/forkd/core/instance"
	"github.com/forkd/forkd/core/plugin"
)

const (
	// Format is the newest version of the manifest.
	Format = 1
	// DefaultTag names the snapshot that set-up prepares.
	DefaultTag = "python"

	manifestFile = "manifest.json"
	stateFile    = "vmstate"
)

// Manifest describes a snapshot. It holds no path, so a data folder can be moved.
type Manifest struct {
	Format int    `json:"format"`
	ID     string `json:"id"`
	// Tag is empty for a snapshot that is kept only while sandboxes need it.
	Tag       string           `json:"tag"`
	CreatedAt time.Time        `json:"created_at"`
	Machine   instance.Machine `json:"machine"`
	// Layers is the whole chain, the base first.
	Layers []string `json:"layers"`
	// Env is what commands start with, as NAME=value.
	Env           []string `json:"env"`
	Hypervisor    Platform `json:"hypervisor"`
	AgentProtocol int      `json:"agent_protocol"`
}

// Platform is what the device state was captured on.
type Platform struct {
	Name        string `json:"name"`
	Version     string `json:"version"`
	StateFormat string `json:"state_format"`
	CPU         string `json:"cpu"`
}

func platformOf(backends *backend.Set) Platform {
	info := backends.Hypervisor.Info
	return Platform{Name: backends.Hypervisor.Name, Version: info.GetVersion(), StateFormat: info.GetStateFormat(), CPU: info.GetCpu()}
}

func readManifest(dir string) (*Manifest, error) {
	path := filepath.Join(dir, manifestFile)
	// The version is read alone, since a newer format may have changed any other field.
	var header struct{ Format int }
	if err := fsutil.ReadJSON(path, &header); err != nil {
		return nil, err
	}
	if header.Format != Format {
		return nil, errdefs.Unsupported.Errorf("%s has format %d and this forkd reads %d: upgrade forkd", path, header.Format, Format)
	}
	m := &Manifest{}
	if err := fsutil.ReadJSON(path, m); err != nil {
		return nil, err
	}
	if err := m.validate(); err != nil || m.ID != filepath.Base(dir) {
		return nil, errdefs.Invalid.Errorf("%s is damaged: %w", path, errors.Join(err, errors.New("it does not describe its folder")))
	}
	return m, nil
}

func (m *Manifest) validate() error {
	if len(m.Layers) == 0 {
		return errors.New("it names no layer")
	}
	return errors.Join(plugin.CheckID(m.Layers...), m.Machine.Kernel.Validate(), m.Machine.Initramfs.Validate(), m.Machine.Image.Validate())
}

// checkRestorable says why the snapshot's memory and devices cannot be restored here, if so.
func (m *Manifest) checkRestorable(here Platform) error {
	refuse := func(what string, made, found any) error {
		return errdefs.Conflict.Errorf("snapshot %s was made with the %s %q, and this host has %q: "+
			"spawn it with `cold` to boot its disk, or remove it and build it again", m.name(), what, made, found)
	}
	switch made := m.Hypervisor; {
	case made.StateFormat != here.StateFormat:
		return refuse("VMM", made.StateFormat, here.StateFormat)
	case made.CPU != here.CPU:
		return refuse("CPU", made.CPU, here.CPU)
	case m.AgentProtocol > wire.Version:
		return errdefs.Conflict.Errorf("snapshot %s speaks agent protocol %d and this forkd only %d: upgrade forkd", m.name(), m.AgentProtocol, wire.Version)
	}
	return nil
}

func (m *Manifest) name() string {
	if m.Tag == "" {
		return m.ID
	}
	return m.Tag
}

var tagPattern = regexp.MustCompile(`^[A-Za-z0-9_-]{1,64}$`)

// CheckTag refuses a malformed tag.
func CheckTag(tag string) error {
	if !tagPattern.MatchString(tag) {
		return errdefs.Invalid.Errorf("the tag %.80q is not 1 to 64 letters, digits, hyphens and underscores", tag)
	}
	return nil
}
