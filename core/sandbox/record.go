package sandbox

import (
	"net/netip"
	"time"

	"github.com/forkd/forkd/core/base/host"
	"github.com/forkd/forkd/core/snapshot"
	"github.com/forkd/forkd/core/tenant"
	"github.com/forkd/forkd/core/tenant/idempotency"
	"github.com/forkd/forkd/core/vm"
	"github.com/forkd/forkd/core/vm/admission"
	"github.com/forkd/forkd/core/vm/cgroup"
	"github.com/forkd/forkd/core/volume"
)

// State is where a sandbox is in its life.
type State string

// The states.
const (
	Running State = "running"
	// Paused means that it is on disk, and has no process.
	Paused State = "paused"
	// Failed means that its VM ended by itself. Its disk is kept until it is killed.
	Failed State = "failed"
)

// Spec is the settings that a fork inherits. A field that is added here is stored, and reaches every fork.
// Maps and slices are shared between records, so replace them and never edit them.
type Spec struct {
	// Tenant owns it, and is empty for the administrator.
	Tenant string `json:"tenant,omitempty"`
	// SnapshotTag is the tag that it, or the sandbox that it is a fork of, was spawned from.
	SnapshotTag string            `json:"snapshot_tag"`
	Labels      map[string]string `json:"labels,omitempty"`
	// OwnEnv is laid over the snapshot's environment, and lasts through a rollback.
	OwnEnv map[string]string `json:"own_env,omitempty"`
	Reseed bool              `json:"reseed"`
	Limits cgroup.Limits     `json:"limits,omitzero"`
	Rates  vm.Rates          `json:"rates,omitzero"`
	// Wait is how long its resumes, and by default its forks, queue for capacity.
	Wait time.Duration `json:"wait_ns,omitempty"`
	// TTL is the time to live that was last asked for.
	TTL       time.Duration `json:"ttl_ns,omitempty"`
	Lifecycle Lifecycle     `json:"lifecycle,omitzero"`
	IdlePause time.Duration `json:"idle_pause_ns,omitempty"`
	// Preemptible means that it may be paused while it is idle, to make room for another.
	Preemptible bool `json:"preemptible,omitempty"`
	// Checkpoints is the most that it keeps. With 0 it takes none.
	Checkpoints int `json:"checkpoints,omitempty"`
	// Tentative means that it is killed when its lease lapses, and not paused.
	Tentative bool `json:"tentative,omitempty"`
	// Volumes are all that the guest can reach, whatever its snapshot has mounted.
	Volumes []volume.Mount `json:"volumes,omitempty"`
	Egress
}

// Placement is where a sandbox is, and who may change it. This package stores it, and leaves its meaning to the Delegates.
type Placement struct {
	// Pinned means that it must stay on its Node.
	Node      string    `json:"node,omitempty"`
	Pinned    bool      `json:"pinned,omitempty"`
	Ownership Ownership `json:"keeping,omitempty"`
	// Remote is set while its snapshots are not on this host.
	Remote *RemoteSnapshots `json:"away,omitempty"`
}

// Ownership is empty unless a paused sandbox was offered to other hosts, which may have taken it over since.
type Ownership string

// The values of Ownership.
const (
	// Offered is on record before the others are told, and Stored afterwards.
	Offered Ownership = "offered"
	Stored  Ownership = "stored"
)

// RemoteSnapshots says where in an object store a sandbox's snapshots are.
type RemoteSnapshots struct {
	Head   snapshot.Stored `json:"head"`
	Origin snapshot.Stored `json:"origin,omitzero"`
}

// Record is what the store keeps of a sandbox: its Spec, its Placement, and its own state, which no fork inherits.
type Record struct {
	ID string `json:"id"`
	Spec
	Placement

	State     State     `json:"state"`
	Reason    string    `json:"reason,omitempty"`
	CreatedAt time.Time `json:"created_at"`
	// Warning is what its last boot or pause could not do.
	Warning string `json:"warning,omitempty"`
	// Call is the one that started it, if that had an idempotency key.
	Call idempotency.ID `json:"call,omitempty"`
	// Pooled means that its first VM was a warm one.
	Pooled bool `json:"pooled,omitempty"`
	// Epoch rises whenever the guest is rewound, which voids the calls made before.
	Epoch uint64 `json:"epoch"`
	// Rollbacks counts those times at which its files were rewound too.
	Rollbacks uint64 `json:"rollbacks,omitempty"`

	// Instance is the VM behind it now, if it is not paused, and Mapped the layers that this restored from.
	Instance string   `json:"instance,omitempty"`
	Mapped   []string `json:"mapped,omitempty"`
	// Head is its last snapshot, or the one that its instance started from.
	Head       snapshot.Ref `json:"head"`
	Hypervisor string       `json:"hypervisor"`
	Isolation  string       `json:"isolation"`
	// Platform is that of the VMM which the instance was started on. The host may have been given another since.
	Platform  snapshot.Platform `json:"platform,omitzero"`
	VCPUs     int               `json:"vcpus,omitempty"`
	MemoryMiB int64             `json:"memory_mib,omitempty"`
	DiskMiB   int64             `json:"disk_mib,omitempty"`
	// Env is the guest's whole environment, as NAME=value. PlainEnv is Env without the secrets, if there are any.
	Env      []string `json:"env"`
	PlainEnv []string `json:"plain_env,omitzero"`
	// Dir and User are the image's defaults for commands.
	Dir  string `json:"dir,omitempty"`
	User string `json:"user,omitempty"`
	// Services are those of its snapshot's Compose stack.
	Services []string `json:"services,omitempty"`

	ForkedFrom string `json:"forked_from,omitempty"`
	Branches   int    `json:"branches,omitempty"`
	// Origin is the snapshot that it was spawned or forked from, which its changes count from.
	Origin string `json:"origin,omitempty"`
	// Ancestors are those beyond ForkedFrom that lived at its fork, and Merges its latest merges into others. It holds their snapshots.
	Ancestors []Ancestor `json:"ancestors,omitempty"`
	Merges    []Merged   `json:"merges,omitempty"`
	Family    Family     `json:"family,omitzero"`
	// ForkedAfter is the last step of its source's history at the fork.
	ForkedAfter int `json:"forked_after,omitempty"`

	ExpiresAt time.Time `json:"expires_at,omitzero"`
	// Lease is how long it may go without a renewal, and AbandonedAt when that last ran out.
	Lease       time.Duration `json:"lease_ns,omitempty"`
	AbandonedAt time.Time     `json:"abandoned_at,omitzero"`
	Ports       []Port        `json:"ports,omitempty"`
	// PastDenials are those of its earlier instances.
	PastDenials []Denial `json:"past_denials,omitempty"`
}

// Port is a guest's TCP port that the host listens for.
type Port struct {
	Port     uint16         `json:"port"`
	HostAddr netip.AddrPort `json:"host_addr"`
}

// Refs are the snapshots and layers that the sandbox keeps from being deleted.
func (r Record) Refs() []snapshot.Ref {
	if r.Remote != nil {
		return nil
	}
	refs := []snapshot.Ref{r.Head, {Snapshot: r.Origin, Layers: r.Mapped}}
	for _, ancestor := range r.Ancestors {
		refs = append(refs, snapshot.Ref{Snapshot: ancestor.Snapshot})
	}
	for _, merged := range r.Merges {
		refs = append(refs, snapshot.Ref{Snapshot: merged.Snapshot})
	}
	return refs
}

func (r *Record) setTTL(ttl time.Duration) {
	if r.TTL, r.ExpiresAt = ttl, (time.Time{}); ttl > 0 {
		r.ExpiresAt = time.Now().UTC().Add(ttl)
	}
}

// Status is a record with what is true of its VM at the moment.
type Status struct {
	Record
	// Pid is 0 when there is no VMM.
	Pid    int
	Memory host.Memory
}

// Use is what the sandbox counts for while it runs.
func (r Record) Use() admission.Use {
	use := vm.UseOf(vm.Machine{VCPUs: r.VCPUs, MemoryMiB: r.MemoryMiB}, r.Limits)
	use.Sandboxes = 1
	return use
}

// VisibleTo reports whether a caller may know of the sandbox. The administrator knows of all.
func (r Record) VisibleTo(caller string) bool { return caller == tenant.Admin || caller == r.Tenant }

// Ancestor is a sandbox that another descends from, and the snapshot at which their line left it.
type Ancestor struct {
	Sandbox string `json:"sandbox"`
	// Snapshot is empty if it has stayed on another host.
	Snapshot string `json:"snapshot,omitempty"`
}

// Merged is a merge of a sandbox into another. The next one between the two counts from Snapshot, which is the first one's.
type Merged struct {
	Into     string    `json:"into"`
	Scope    string    `json:"scope"`
	Snapshot string    `json:"snapshot"`
	At       time.Time `json:"at"`
	// Rollbacks and IntoRollbacks are each sandbox's count at the time. A later rollback may have undone the merge.
	Rollbacks     uint64 `json:"rollbacks"`
	IntoRollbacks uint64 `json:"into_rollbacks"`
}

// Family is a sandbox's part in forks from inside.
type Family struct {
	// Limit is how many descendants the head of a family may ever have, and Used how many it has had.
	Limit int `json:"limit"`
	Used  int `json:"used,omitempty"`
	// Head and the rest are set for a child that its parent's guest asked for.
	Head  string `json:"head,omitempty"`
	Ask   uint64 `json:"ask,omitempty"`
	Index int    `json:"index,omitempty"`
	// Result is set once the child has given it.
	Result *Result `json:"result,omitempty"`
}

// Result is what a child came to.
type Result struct {
	// Value is JSON.
	Value []byte `json:"value,omitempty"`
	Error string `json:"error,omitempty"`
}

// IsChildOf reports whether the guest of another sandbox asked for this one.
func (r Record) IsChildOf(id string) bool { return r.Family.Head != "" && r.ForkedFrom == id }
