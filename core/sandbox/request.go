package sandbox

import (
	"cmp"
	"context"
	"errors"
	"maps"
	"slices"
	"time"

	"github.com/forkd/forkd/core/base/label"
	"github.com/forkd/forkd/core/errdefs"
	"github.com/forkd/forkd/core/guest"
	"github.com/forkd/forkd/core/snapshot"
	"github.com/forkd/forkd/core/vm"
	"github.com/forkd/forkd/core/vm/cgroup"
	"github.com/forkd/forkd/core/volume"
)

// Request says what children to start. What is nil takes the default, or in a fork the source's.
type Request struct {
	Count int
	Env   map[string]string
	Settings
	// Reseed gives the warm interpreter's generators new seeds.
	Reseed *bool
	// Preemptible lets the children be paused while they are idle, to make room for others.
	Preemptible *bool `json:",omitempty"`
	// Cold boots from the disk, and restores nothing.
	Cold bool
	// Size gives a built snapshot's children another machine. Any other source needs Cold for that.
	Size snapshot.Size `json:",omitzero"`
	// Tentative is for children that may be thrown away: they get no network, no checkpoints and read-only volumes, unless the request gives those back.
	Tentative bool
	// Limits that are 0 are none, or in a fork the source's.
	Limits cgroup.Limits
	Rates  vm.Rates
	// Wait is how long to queue for capacity.
	Wait *time.Duration
	// Volumes replace those of a fork's source.
	Volumes []volume.Mount
	// Inherited is a spawn's default network and secrets, when it carries on for an earlier sandbox.
	Inherited Egress
	// SelfForkLimit is how many descendants each may have by forks from inside.
	SelfForkLimit *int
	// Pinned starts them on this host, and keeps them here.
	Pinned bool

	// From, if set, gives a fork an earlier snapshot of its source, held, in place of the present. It may edit the children's record.
	From func(ctx context.Context, source *Operation, child *Record) (*snapshot.Manifest, error) `json:"-"`
	// Family is set for a fork from inside.
	Family *Family `json:"-"`
	// AtOnce leaves Wait to the children's resumes.
	AtOnce bool `json:"-"`
}

// Check refuses a request that is wrong whatever it starts from.
func (m *Manager) Check(request Request) error {
	if limit := m.Limits.Children; request.Count < 1 || request.Count > limit {
		return errdefs.Invalid.Errorf("n is %d, and must be from 1 to %d (limits.children)", request.Count, limit)
	}
	return errors.Join(guest.CheckEnv(request.Env), label.Check(request.Labels), m.Launcher.CheckLimits(request.Limits), m.Launcher.CheckRates(request.Rates))
}

// Sized returns the record with the request's size, limits and wait, which is all that admission needs.
func (request Request) Sized(like Record) Record {
	like.Limits = cgroup.Limits{MemoryMiB: cmp.Or(request.Limits.MemoryMiB, like.Limits.MemoryMiB), CPU: cmp.Or(request.Limits.CPU, like.Limits.CPU)}
	like.VCPUs, like.MemoryMiB = cmp.Or(request.Size.VCPUs, like.VCPUs), cmp.Or(request.Size.MemoryMiB, like.MemoryMiB)
	if like.Preemptible = *cmp.Or(request.Preemptible, &like.Preemptible); like.Preemptible {
		like.Wait = cmp.Or(like.Wait, preemptibleWait)
	}
	like.Wait = *cmp.Or(request.Wait, &like.Wait)
	return like
}

// queueTime is how long this call may queue for capacity.
func (request Request) queueTime(like Record) time.Duration {
	if request.AtOnce {
		return 0
	}
	return request.Sized(like).Wait
}

// apply lays the request over the defaults in the children's record. The network, the secrets and the volumes are left to the caller.
func (request Request) apply(child *Record) {
	*child = request.Sized(*child)
	request.Settings.apply(child)
	child.Lifecycle.Boot, child.Pinned = false, request.Pinned
	child.Rates = request.Rates.Or(child.Rates)
	child.Reseed = *cmp.Or(request.Reseed, &child.Reseed)
	child.Family.Limit = *cmp.Or(request.SelfForkLimit, &child.Family.Limit)
	child.Family = *cmp.Or(request.Family, &child.Family)
	env := map[string]string{}
	maps.Copy(env, child.OwnEnv)
	maps.Copy(env, request.Env)
	child.OwnEnv = env
}

// restrain gives children that may be thrown away no means to leave a trace. A request can give some back.
func (r *Record) restrain() {
	r.Tentative, r.Checkpoints = true, 0
	r.Network.Allow = []string{}
	r.Volumes = slices.Clone(r.Volumes)
	for i := range r.Volumes {
		r.Volumes[i].ReadOnly = true
	}
}
