package vm

import (
	"context"
	"errors"
	"sync"

	"golang.org/x/sync/errgroup"
	"google.golang.org/protobuf/proto"

	"github.com/forkd/forkd/core/plugin/hypervisor"
	"github.com/forkd/forkd/core/plugin/memory"
	"github.com/forkd/forkd/core/plugin/network"
	"github.com/forkd/forkd/core/plugin/storage"
	"github.com/forkd/forkd/core/vm/cgroup"
)

// waveSize is how many VMs of a batch are prepared together.
const waveSize = 32

// prepared is an instance that has no guest yet. Its fields say what it has so far.
type prepared struct {
	id       string
	launched bool
	wasSpare bool
	disk     string
	// source was made from view.
	source *memory.Source
	view   *memory.View
	// err is for its start to report.
	err  error
	used bool
}

func (l *Launcher) newPrepared(limits cgroup.Limits) *prepared {
	id, err := l.homes.create(limits)
	return &prepared{id: id, err: err}
}

// spareOrNew takes a spare VMM for a restore. A boot is too slow to gain from one.
func (l *Launcher) spareOrNew(origin Origin) *prepared {
	if origin.Memory != nil {
		if id := l.spares.take(spareKind{origin.Limits, origin.Rates}); id != "" {
			return &prepared{id: id, launched: true, wasSpare: true}
		}
	}
	return l.newPrepared(origin.Limits)
}

// prepare does what is left of all that comes before a load or a boot.
func (l *Launcher) prepare(ctx context.Context, p *prepared, origin Origin) {
	if p.err != nil {
		return
	}
	var meanwhile errgroup.Group
	if p.disk == "" {
		meanwhile.Go(func() error {
			made, err := l.backends.Storage.Client.CreateDisk(ctx, &storage.CreateDiskRequest{Id: p.id, Chain: origin.Chain, Template: origin.DiskTemplate})
			p.disk = made.GetPath()
			return err
		})
	}
	if origin.Memory != nil && !proto.Equal(p.view, origin.Memory) {
		meanwhile.Go(func() error { return l.prepareMemory(ctx, p, origin.Memory) })
	}
	if !p.launched {
		p.launched, p.err = true, l.launchVMM(ctx, p.id, origin.Rates)
	}
	p.err = errors.Join(p.err, meanwhile.Wait())
}

func (l *Launcher) prepareMemory(ctx context.Context, p *prepared, view *memory.View) (err error) {
	sources := l.backends.Memory.Client
	if p.view != nil { // a slow batch has been given another, and this one may have expired
		if _, err := sources.Release(ctx, &memory.Instance{Id: p.id}); err != nil {
			return err
		}
	}
	p.view = view
	p.source, err = sources.Prepare(ctx, &memory.PrepareRequest{Id: p.id, View: view})
	return err
}

// launchVMM makes what does not depend on a snapshot: the link and the empty VMM.
func (l *Launcher) launchVMM(ctx context.Context, id string, rates Rates) error {
	link, err := l.backends.Network.Client.Prepare(ctx, &network.Instance{Id: id})
	if err != nil {
		return err
	}
	confinement, err := l.Jails.assign(id)
	if err != nil {
		return err
	}
	confinement.Cgroups = l.homes.groupOf(id)
	_, err = l.backends.Hypervisor.Client.Launch(ctx, &hypervisor.LaunchRequest{Id: id, Dir: l.homes.path(id), Link: link, Confinement: confinement, Rates: rates.encode()})
	return err
}

// prepareWave makes its calls to the plugins all at once, which costs far less CPU than making them between the starts of guests.
// It returns nils if it can do nothing ahead.
func (l *Launcher) prepareWave(caller context.Context, count int, origins func() (Origin, error)) []*prepared {
	wave := make([]*prepared, count)
	if caller.Err() != nil || !l.backends.Storage.Info.GetSharesBlocks() { // a disk that is copied takes long enough to need a slot
		return wave
	}
	origin, err := origins()
	if err != nil {
		return wave
	}
	ctx, cancel := uninterrupted(caller)
	defer cancel()
	for i := range wave {
		wave[i] = l.spareOrNew(origin)
	}
	var all sync.WaitGroup
	for _, p := range wave {
		all.Go(func() {
			if l.prepare(ctx, p, origin); p.err == nil && origin.Memory != nil && l.backends.Hypervisor.Info.GetPreparesLoads() {
				_, p.err = l.backends.Hypervisor.Client.PrepareLoad(ctx, l.loadRequest(p, origin))
			}
		})
	}
	all.Wait()
	return wave
}

// discardUnused takes nil too. A failure is retried.
func (l *Launcher) discardUnused(ctx context.Context, p *prepared) {
	if p != nil && !p.used {
		_ = l.Remove(ctx, p.id, nil)
	}
}
