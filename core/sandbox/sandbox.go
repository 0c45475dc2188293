package sandbox

import (
	"context"
	"errors"
	"sync"
	"sync/atomic"
	"time"

	"github.com/forkd/forkd/core/base/host"
	"github.com/forkd/forkd/core/errdefs"
	"github.com/forkd/forkd/core/guest"
	"github.com/forkd/forkd/core/sandbox/history"
	"github.com/forkd/forkd/core/snapshot"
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

// Record is what the store keeps of a sandbox.
type Record struct {
	ID string `json:"id"`
	// Tenant owns it, and is empty for the administrator.
	Tenant    string    `json:"tenant,omitempty"`
	State     State     `json:"state"`
	Reason    string    `json:"reason,omitempty"`
	CreatedAt time.Time `json:"created_at"`
	// Warning is what its last boot or pause could not do.
	Warning string `json:"warning,omitempty"`
	// Call is the one that started it, if that had an idempotency key.
	Call idempotency.ID `json:"call,omitempty"`
	// Node is where it is in a cluster, and Pinned means that it must stay there.
	Node    string           `json:"node,omitempty"`
	Pinned  bool             `json:"pinned,omitempty"`
	Keeping Ownership        `json:"keeping,omitempty"`
	Away    *RemoteSnapshots `json:"away,omitempty"`
	// Pooled means that its first VM was kept ready.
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
	// Wait is how long its wake-ups, and by default its forks, queue for room.
	Wait time.Duration `json:"wait_ns,omitempty"`

	// SnapshotTag is the tag that it, or the sandbox that it is a fork of, was spawned from.
	SnapshotTag string `json:"snapshot_tag"`
	ForkedFrom  string `json:"forked_from,omitempty"`
	Branches    int    `json:"branches,omitempty"`
	// Origin is the snapshot that it was spawned or forked from, which its changes count from.
	Origin string `json:"origin,omitempty"`
	// Ancestors are those beyond ForkedFrom that lived at its fork, and Merges its latest merges into others. It holds their snapshots.
	Ancestors []Ancestor `json:"ancestors,omitempty"`
	Merges    []Merged   `json:"merges,omitempty"`
	Family    Family     `json:"family,omitzero"`
	// ForkedAfter is the last step of its source's history at the fork.
	ForkedAfter int `json:"forked_after,omitempty"`
	// Checkpoints is the most that it keeps. With 0 it takes none.
	Checkpoints int `json:"checkpoints,omitempty"`
	// Tentative means that it is killed when its lease lapses, and not paused.
	Tentative bool `json:"tentative,omitempty"`
	// Env is the guest's whole environment, as NAME=value. OwnEnv is the part that lasts through a rollback.
	Env    []string          `json:"env"`
	OwnEnv map[string]string `json:"own_env,omitempty"`
	// Dir and User are the image's defaults for commands.
	Dir    string            `json:"dir,omitempty"`
	User   string            `json:"user,omitempty"`
	Labels map[string]string `json:"labels,omitempty"`
	Reseed bool              `json:"reseed"`
	Limits cgroup.Limits     `json:"limits,omitzero"`
	Rates  vm.Rates          `json:"rates,omitzero"`
	// TTL is the time to live that was last asked for, which its forks are given too.
	TTL       time.Duration `json:"ttl_ns,omitempty"`
	ExpiresAt time.Time     `json:"expires_at,omitzero"`
	Lifecycle Lifecycle     `json:"lifecycle,omitzero"`
	IdlePause time.Duration `json:"idle_pause_ns,omitempty"`
	// Lease is how long it may go without a renewal, and AbandonedAt when that last ran out.
	Lease       time.Duration `json:"lease_ns,omitempty"`
	AbandonedAt time.Time     `json:"abandoned_at,omitzero"`
	Ports       []Port        `json:"ports,omitempty"`
	// Volumes are all that the guest can reach, whatever its snapshot has mounted.
	Volumes []volume.Mount `json:"volumes,omitempty"`

	Egress
	// PlainEnv is Env as it would be without secrets, if there are any.
	PlainEnv []string `json:"plain_env,omitzero"`
	// PastDenials are those of its earlier instances.
	PastDenials []Denial `json:"past_denials,omitempty"`
}

func (r Record) holds() []snapshot.Ref {
	if r.Away != nil {
		return nil
	}
	holds := []snapshot.Ref{r.Head, {Snapshot: r.Origin, Layers: r.Mapped}}
	for _, ancestor := range r.Ancestors {
		holds = append(holds, snapshot.Ref{Snapshot: ancestor.Snapshot})
	}
	for _, merged := range r.Merges {
		holds = append(holds, snapshot.Ref{Snapshot: merged.Snapshot})
	}
	return holds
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

type sandbox struct {
	// life ends when it is gone.
	life context.Context
	end  context.CancelCauseFunc
	// waking is taken before change, by the one call that waits for room to wake it.
	waking chan struct{}
	// stopping is set while it is being paused for its disk.
	stopping atomic.Bool
	history  *history.Log
	// releasing is held through a release of its outbox, and forking through a fork from inside.
	releasing chan struct{}
	forking   sync.Mutex
	// storing is held while it is being sent to a cluster's store.
	storing sync.Mutex
	// settled ends once it has given its result, has failed or was killed.
	settled context.Context
	settle  context.CancelFunc

	// change is held through each change of the record or the instance. It guards the next five fields.
	change sync.Mutex
	// gone is why it can be changed no more: it was killed, or the daemon is stopping.
	gone error
	// parked has the calls that were in flight when it was paused.
	parked *guest.Client
	// seat is its right to have an instance.
	seat *admission.Reservation
	// listeners end the published ports.
	listeners map[uint16]func()
	// stopAttending ends the listening to its guest's asks.
	stopAttending func()

	mu     sync.Mutex
	record Record
	// instance is nil unless the state is Running.
	instance *vm.Instance
	// leaving sends new calls to wait for change, since the instance is about to end.
	leaving     bool
	calls       int
	connections int
	// diskBytes is what its tenant is charged for its instance's disk.
	diskBytes int64
	// lastUsed is the end of the last call, and lastBusy that of the last process, as far as is known.
	lastUsed, lastBusy, renewed time.Time
	timer                       *time.Timer
	// kills counts the calls that wait to kill it, and interrupt ends the wait for its guest that holds them up.
	kills     int
	interrupt context.CancelCauseFunc
}

func (s *sandbox) current() (Record, *vm.Instance) {
	s.mu.Lock()
	defer s.mu.Unlock()
	return s.record, s.instance
}

func (s *sandbox) status() Status {
	record, inst := s.current()
	if inst == nil {
		return Status{Record: record}
	}
	return Status{Record: record, Pid: inst.Pid, Memory: host.ProcessMemory(inst.Pid)}
}

func (s *sandbox) wasKilled() bool { return errors.Is(context.Cause(s.life), errdefs.NotFound) }

func (s *sandbox) setLeaving(leaving bool) {
	s.mu.Lock()
	defer s.mu.Unlock()
	s.leaving = leaving
}

var errBeingKilled = errdefs.Conflict.Errorf("the sandbox is being killed, or the daemon is stopping")

// untilKilled is for work that waits for the guest with change held. Call done before another such wait.
func (s *sandbox) untilKilled(ctx context.Context) (_ context.Context, done func()) {
	ctx, cancel := context.WithCancelCause(ctx)
	s.mu.Lock()
	defer s.mu.Unlock()
	if s.interrupt = cancel; s.kills > 0 {
		cancel(errBeingKilled)
	}
	return ctx, func() { cancel(nil) }
}

// announceKill cuts those waits short, until withdraw is called.
func (s *sandbox) announceKill() (withdraw func()) {
	s.mu.Lock()
	defer s.mu.Unlock()
	if s.kills++; s.interrupt != nil {
		s.interrupt(errBeingKilled)
	}
	return func() {
		s.mu.Lock()
		defer s.mu.Unlock()
		s.kills--
	}
}

// endCalls fails all calls to the guest with cause. The caller holds change.
func (s *sandbox) endCalls(inst *vm.Instance, cause error) {
	if inst != nil {
		inst.Detach(cause)
	}
	if s.parked != nil {
		s.parked.Evict(cause)
		s.parked = nil
	}
}
