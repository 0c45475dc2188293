// Package snapshot keeps the saved machines: memory, device state and disk
// from one instant, immutable, and valid only once the manifest is in place.
package snapshot

import (
	"cmp"
	"encoding/json"
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"time"

	"github.com/forkd/forkd/core/base/fsutil"
	"github.com/forkd/forkd/core/base/host"
	"github.com/forkd/forkd/core/errdefs"
	"github.com/forkd/forkd/core/guest"
	"github.com/forkd/forkd/core/guest/wire"
	"github.com/forkd/forkd/core/image"
	"github.com/forkd/forkd/core/plugin"
	"github.com/forkd/forkd/core/snapshot/recipe"
	"github.com/forkd/forkd/core/vm"
)

const (
	// Format is the newest version of the manifest.
	Format = 1

	manifestFile = "manifest.json"
	stateFile    = "vmstate"

	minMemoryMiB, maxMemoryMiB = 192, 1 << 22
	minDiskMiB, maxDiskMiB     = 64, 1 << 20
	maxVCPUs                   = 32
)

// Manifest describes a snapshot. It holds no path, so a data directory can be moved.
type Manifest struct {
	Format int    `json:"format"`
	ID     string `json:"id"`
	Naming
	CreatedAt time.Time  `json:"created_at"`
	Machine   vm.Machine `json:"machine"`
	// Layers is the whole chain, the base first.
	Layers []string `json:"layers"`
	// ImageLayers is how many of the first layers give only their disk: an OCI image's files, or those of a machine of another size.
	// Other snapshots share them, so compaction leaves them alone.
	ImageLayers int `json:"image_layers,omitempty"`
	// OwnLayers is how many of the last layers count against a tenant's quota. The others are the administrator's.
	OwnLayers int `json:"own_layers,omitempty"`
	// Brought are the blobs that came with a tenant's pack, or with a node's copy.
	Brought []image.Digest `json:"brought,omitempty"`
	Provenance
	// Ancestors are the ids of the tagged snapshots that it descends from, the root first.
	Ancestors []string `json:"ancestors,omitempty"`
	// Cost is set for a branch.
	Cost *Cost `json:"cost,omitempty"`
	recipe.Defaults
	// Recipe is run whenever its disk is booted. A branch has that of the snapshot that its sandbox began with.
	Recipe recipe.Recipe `json:"recipe,omitzero"`
	// ImageConfig is the configuration of the image or the Dockerfile that it was built from, as Docker writes it.
	ImageConfig json.RawMessage `json:"image_config,omitempty"`
	// Remakeable means that its memory holds nothing that the recipe could not make again.
	Remakeable bool `json:"remakeable,omitempty"`
	// DiskSynced means that the guest had flushed its files, so that none is in its memory alone.
	DiskSynced    bool     `json:"disk_synced,omitempty"`
	Hypervisor    Platform `json:"hypervisor"`
	AgentProtocol int      `json:"agent_protocol"`
	// AgentRevision is the constant as it was when its agent was built.
	AgentRevision int `json:"agent_revision,omitempty"`
	// HostKernel is the release of Linux under which the device state was captured.
	HostKernel string `json:"host_kernel,omitempty"`
}

// Naming is what users say of a snapshot.
type Naming struct {
	// Owner is the tenant for whom it was made. The catalog fills it in.
	Owner string `json:"owner,omitempty"`
	// Shared is nil until the administrator has said whether tenants may use it.
	Shared *bool `json:"shared,omitempty"`
	// PoolSize is nil until the administrator has said how many children to keep ready.
	PoolSize *int `json:"pool_size,omitempty"`
	// Tag is empty for a snapshot that is kept only while it is referenced.
	Tag          string            `json:"tag"`
	Labels       map[string]string `json:"labels,omitempty"`
	ExpiresAt    time.Time         `json:"expires_at,omitzero"`
	BranchedFrom string            `json:"branched_from,omitempty"`
	// Checkpoint means that it belongs to the sandbox BranchedFrom, and goes with that.
	Checkpoint bool `json:"checkpoint,omitempty"`
	// Replace takes the tag from a snapshot that has it, once the new one is whole.
	Replace bool `json:"-"`
}

// Provenance is what a build records.
type Provenance struct {
	// Inputs is a digest of all that a tag was built from.
	Inputs string `json:"inputs,omitempty"`
	// StepKey is set on a cached step, which has no tag.
	StepKey string `json:"step_key,omitempty"`
	// LastStep is the id of the cached step that it stands on, and keeps.
	LastStep string `json:"last_step,omitempty"`
	// OtherSteps are those of the other stages that it has taken files from. It keeps them too.
	OtherSteps []string `json:"other_steps,omitempty"`
	// VariantOf is the id of the snapshot that it is a remake of, at another size.
	VariantOf string `json:"variant_of,omitempty"`
	// RemadeFrom is the id of the snapshot that it stands in for, on a host that cannot restore that one.
	RemadeFrom string `json:"remade_from,omitempty"`
}

func (p Provenance) steps() []string { return append([]string{p.LastStep}, p.OtherSteps...) }

// Cost is what a branch took.
type Cost struct {
	Full          bool  `json:"full,omitempty"`
	StoppedMicros int64 `json:"stopped_us"`
	StoredBytes   int64 `json:"stored_bytes"`
}

// rootCopy returns what describes the machine, with no name, layers or ancestors.
func (m *Manifest) rootCopy() Manifest {
	return Manifest{
		Machine: m.Machine, Defaults: m.Defaults, Recipe: m.Recipe, ImageConfig: m.ImageConfig, Remakeable: m.Remakeable, DiskSynced: m.DiskSynced,
		Hypervisor: m.Hypervisor, AgentProtocol: m.AgentProtocol, AgentRevision: m.AgentRevision, Brought: m.Brought, HostKernel: m.HostKernel,
	}
}

// MemoryLayers is the part of the chain above an image's files.
func (m *Manifest) MemoryLayers() []string { return m.Layers[m.ImageLayers:] }

func (m *Manifest) blobs() []image.Digest {
	return []image.Digest{m.Machine.Kernel, m.Machine.Initramfs, m.Machine.Image}
}

// Platform is what the device state was captured on.
type Platform struct {
	Name        string `json:"name"`
	Version     string `json:"version"`
	StateFormat string `json:"state_format"`
	CPU         string `json:"cpu"`
}

// Platform is this host's.
func (c *Catalog) Platform() Platform {
	info := c.Backends.Hypervisor.Info
	return Platform{Name: c.Backends.Hypervisor.Name, Version: info.GetVersion(), StateFormat: info.GetStateFormat(), CPU: info.GetCpu()}
}

// Restores reports whether a host can restore what was captured on another.
func (p Platform) Restores(made Platform) bool {
	return p.StateFormat == made.StateFormat && p.CPU == made.CPU
}

func readManifest(dir string) (*Manifest, error) {
	path := filepath.Join(dir, manifestFile)
	data, err := os.ReadFile(path)
	if err != nil {
		return nil, err
	}
	m, err := parseManifest(data, path)
	if err == nil && m.ID != filepath.Base(dir) {
		err = errdefs.Invalid.Errorf("%s is damaged: it describes the snapshot %.80q", path, m.ID)
	}
	return m, err
}

func parseManifest(data []byte, source string) (*Manifest, error) {
	// The version is read alone, since a newer format may have changed any other field.
	var header struct{ Format int }
	if json.Unmarshal(data, &header) == nil && header.Format > Format {
		return nil, fsutil.CheckFormat(source, header.Format, Format)
	}
	m := &Manifest{}
	err := json.Unmarshal(data, m)
	if err == nil {
		err = m.validate()
	}
	if err != nil {
		return nil, errdefs.Invalid.Errorf("%s is damaged: %w", source, err)
	}
	m.migrate()
	return m, nil
}

func (m *Manifest) validate() error {
	if m.Format < 1 || len(m.Layers) == 0 {
		return errors.New("it has no format or no layer")
	}
	if m.ImageLayers < 0 || m.ImageLayers > len(m.Layers) || m.OwnLayers < 0 || m.OwnLayers > len(m.Layers) {
		return errors.New("image_layers or own_layers is out of range")
	}
	errs := []error{plugin.CheckID(m.Layers...), CheckShape(m.Machine, maxMemoryMiB), guest.CheckText("env", m.Env...), guest.CheckText("dir or user", m.Dir, m.User), m.Recipe.Check()}
	for _, blob := range m.blobs() {
		errs = append(errs, blob.Validate())
	}
	if slices.ContainsFunc(m.Env, func(entry string) bool { return strings.Index(entry, "=") < 1 }) {
		errs = append(errs, errors.New("an entry of env is not NAME=value"))
	}
	return errors.Join(errs...)
}

// checkBootable refuses a snapshot of which not even the disk can be used.
func (m *Manifest) checkBootable() error {
	if m.AgentProtocol > wire.Version {
		return errdefs.Conflict.Errorf("snapshot %.80s speaks agent protocol %d, and this forkd only %d: upgrade forkd", m.Name(), m.AgentProtocol, wire.Version)
	}
	return nil
}

// ErrForeign is wrapped by the error for a snapshot that another VMM or CPU made.
var ErrForeign = errors.New("its disk can still be booted, by a spawn with `cold` or a sandbox's restart")

// What is said of a snapshot whose DiskSynced is false, and of one whose recipe is not complete.
const (
	DiskBehind    = "its disk may be behind its memory: the guest had not flushed its files when it was saved"
	RecipeUnknown = "its template was built by a forkd that did not record `warm` and `start`, so they cannot be run again: build it again"
)

// checkRestorable says why the snapshot's memory and devices cannot be restored here, if so.
func (m *Manifest) checkRestorable(here Platform) error {
	if err := m.checkBootable(); err != nil || here.Restores(m.Hypervisor) {
		return err
	}
	what, made, found := "VMM", m.Hypervisor.StateFormat, here.StateFormat
	if made == found {
		what, made, found = "CPU", m.Hypervisor.CPU, here.CPU
	}
	var more string
	if !m.DiskSynced {
		more = "; " + DiskBehind
	} else if m.Inputs != "" && !m.Recipe.Complete {
		more = "; " + RecipeUnknown
	}
	return errdefs.Conflict.Errorf("snapshot %.80s was made with the %s %.100q, and this host has %q; %w%s", m.Name(), what, made, found, ErrForeign, more)
}

// explain adds a likely cause to a restore that has failed. A VMM promises nothing across host kernels, but
// it mostly works, so that is no reason to refuse every snapshot after each update of the host.
func (m *Manifest) explain(failure error) error {
	if m.hasOtherKernel() && errdefs.ClassOf(failure) == errdefs.Internal {
		return fmt.Errorf("%w\nSnapshot %.80s was made under Linux %.80q, and this host has %q. If that is the cause, %s", failure, m.Name(), m.HostKernel, host.KernelRelease(), ErrForeign.Error())
	}
	return failure
}

func (m *Manifest) hasOtherKernel() bool {
	return m.HostKernel != "" && m.HostKernel != host.KernelRelease()
}

// Name is its tag, or else its id.
func (m *Manifest) Name() string { return cmp.Or(m.Tag, m.ID) }

// CheckShape refuses sizes that are out of range.
func CheckShape(machine vm.Machine, mostMemoryMiB int64) error {
	return errors.Join(
		within("vcpus", int64(machine.VCPUs), 1, maxVCPUs),
		within("memory_mib", machine.MemoryMiB, minMemoryMiB, mostMemoryMiB),
		within("disk_mib", machine.DiskMiB, minDiskMiB, maxDiskMiB))
}

func within(name string, value, least, most int64) error {
	if value < least || value > most {
		return errdefs.Invalid.Errorf("%s is %d, and must be from %d to %d", name, value, least, most)
	}
	return nil
}
