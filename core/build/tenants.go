package build

import (
	"cmp"
	"context"
	"fmt"
	"reflect"
	"sync"
	"time"

	"github.com/forkd/forkd/core/egress/policy"
	"github.com/forkd/forkd/core/errdefs"
	"github.com/forkd/forkd/core/snapshot"
	"github.com/forkd/forkd/core/tenant"
	"github.com/forkd/forkd/core/vm"
	"github.com/forkd/forkd/core/vm/admission"
	"github.com/forkd/forkd/core/vm/cgroup"
)

// checkRights refuses a tenant the files of the host, before anything tells whether they exist.
func (r Recipe) checkRights(ctx context.Context) error {
	if r.Kernel == "" && r.RootFS == "" {
		return nil
	}
	return tenant.RequireAdmin(ctx, "a path on the host (kernel, rootfs)")
}

// packagesInImage means that the packages go into the default image, which is made on the host and
// cached for all. A tenant's are installed in its guest, and so run none of their scripts on the host.
func (j *job) packagesInImage() bool { return j.onDefaultImage() && j.owner == tenant.Admin }

// admitted runs the part of a build that has a VM, under its owner's quota and network policy.
func (j *job) admitted(ctx context.Context, work func(context.Context) (Result, error)) (Result, error) {
	launcher := j.session.launcher
	reservations, err := launcher.Admit(ctx, admission.Request{Owner: j.owner, Count: 1, Each: vm.UseOf(j.machine, cgroup.Limits{}), Wait: j.wait})
	if err != nil {
		return Result{}, fmt.Errorf("the build's VM: %w", err)
	}
	defer reservations[0].Release()
	j.session.reservation = reservations[0]
	if j.owner == tenant.Admin {
		return work(ctx)
	}
	policy := j.service.options.Tenants.SettingsOf(j.owner).Network
	if launcher.Connected() {
		j.session.egress.Policy = vm.PolicyOf(policy)
	}
	ctx, stop := context.WithCancelCause(ctx)
	var meter sync.WaitGroup
	defer meter.Wait()
	defer stop(nil)
	meter.Go(func() { stop(j.supervise(ctx, policy)) })
	result, err := work(ctx)
	if err != nil {
		err = cmp.Or(context.Cause(ctx), err)
	}
	return result, err
}

// supervise charges the tenant for what the build's guest writes. It returns when ctx ends,
// or with an error when that is past the quota or the tenant's network policy has changed.
func (j *job) supervise(ctx context.Context, policy policy.Lists) error {
	tenants, charged := j.service.options.Tenants, int64(0)
	defer func() { tenants.CountDisk(j.owner, -charged) }()
	var free int64
	for ticks := time.Tick(tenant.MeterInterval); ; {
		select {
		case <-ticks:
		case <-ctx.Done():
			return nil
		}
		if !reflect.DeepEqual(policy, tenants.SettingsOf(j.owner).Network) {
			return errdefs.Conflict.Errorf("the build was stopped, because its tenant's network policy has changed: build again, which keeps the finished steps")
		}
		vm := j.session.metered.Load()
		if vm == nil {
			continue
		}
		bytes, ok := j.service.options.Launcher.MeasureDisks(ctx, vm.ID)[vm.ID]
		if j.billing == snapshot.Free {
			free = cmp.Or(free, bytes)
		}
		if bytes = max(bytes-free, 0); ok && bytes != charged {
			if err := tenants.ChargeDisk(j.owner, bytes-charged); err != nil {
				return err
			}
			charged = bytes
		}
	}
}

// eraseTenant stops the caller's builds, and drops their logs, steps and uploads.
func (s *Service) eraseTenant(ctx context.Context) error {
	owner := tenant.Caller(ctx)
	var builds []*Build
	s.mu.Lock()
	for _, table := range []map[string]*Build{s.latest, s.remakes} {
		for key, b := range table {
			if b.owner == owner {
				builds = append(builds, b)
				delete(table, key)
			}
		}
	}
	s.mu.Unlock()
	for _, b := range builds {
		b.cancel(errdefs.Conflict.Errorf("the build was stopped, because its tenant was deleted"))
		<-b.done
	}
	s.kept.dropWhere(ctx, func(step keptStep) bool { return step.Owner == owner })
	s.Uploads.removeWhere(func(found *upload) bool { return found.owner == owner })
	return nil
}
