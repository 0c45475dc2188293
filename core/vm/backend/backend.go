// Package backend starts the four plugins that the configuration picks, and
// checks that they work on this host and with each other.
package backend

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"time"

	"google.golang.org/grpc"

	"github.com/forkd/forkd/core/errdefs"
	"github.com/forkd/forkd/core/guest"
	"github.com/forkd/forkd/core/plugin"
	"github.com/forkd/forkd/core/plugin/hypervisor"
	"github.com/forkd/forkd/core/plugin/memory"
	"github.com/forkd/forkd/core/plugin/network"
	"github.com/forkd/forkd/core/plugin/storage"
)

// probeTimeout only ends a hang. It must allow for starting every plugin on a starved host.
const probeTimeout = 3 * time.Minute

// Names maps each plugin kind to its backend's name.
type Names map[string]string

// Backend is a running plugin, and what it said of itself.
type Backend[Client, Info any] struct {
	Name   string
	Client Client
	Info   *Info
	// Passed holds the reasons why Auto did not take the backends that it prefers.
	Passed  []error
	process *plugin.Process
}

func (b Backend[Client, Info]) close() {
	if b.process != nil {
		b.process.Close()
	}
}

// Set is one backend of each kind.
type Set struct {
	Hypervisor Backend[hypervisor.HypervisorClient, hypervisor.Info]
	Memory     Backend[memory.MemoryClient, memory.Info]
	Storage    Backend[storage.StorageClient, storage.Info]
	Network    Backend[network.NetworkClient, network.Info]
	// DialGuest, if set, opens a guest's channel in place of its VMM's socket.
	DialGuest func(*hypervisor.VM) guest.Dialer
}

// Start runs and probes the backends. If inUse is not nil, it names those that
// hold live sandboxes: Auto keeps to them, and others are refused.
func (r Registry) Start(ctx context.Context, inUse Names) (*Set, error) {
	names := r.configured()
	for kind, name := range inUse {
		if names[kind] != Auto && names[kind] != name {
			return nil, errdefs.Conflict.Errorf("the data directory has sandboxes on the %s backend %q: kill them before changing to %q", kind, name, names[kind])
		}
		names[kind] = name
	}
	ctx, cancel := context.WithTimeout(ctx, probeTimeout)
	defer cancel()
	set := &Set{}
	failures := make(chan error)
	hypervisorChosen := make(chan struct{})
	go func() {
		err := choose(ctx, r, names, hypervisor.Kind, hypervisor.HypervisorClient.Probe, &set.Hypervisor)
		close(hypervisorChosen)
		failures <- err
	}()
	go func() { failures <- choose(ctx, r, names, memory.Kind, memory.MemoryClient.Probe, &set.Memory) }()
	go func() { failures <- choose(ctx, r, names, storage.Kind, storage.StorageClient.Probe, &set.Storage) }()
	// Auto passes over a network whose links the hypervisor does not take, or that the host blocks.
	probeNetwork := func(client network.NetworkClient, ctx context.Context, request *network.ProbeRequest, _ ...grpc.CallOption) (*network.Info, error) { //nolint:revive // a method's order
		info, err := client.Probe(ctx, request)
		<-hypervisorChosen
		if offers := set.Hypervisor.Info; err == nil && names["network"] == Auto && offers != nil && !slices.Contains(offers.GetLinkKinds(), info.GetLinkKind()) {
			err = errdefs.Unsupported.Errorf("%s %s does not take a %s: install a newer one", set.Hypervisor.Name, offers.GetVersion(), info.GetLinkKind())
		} else if names["network"] == Auto && info.GetBlocked() {
			err = errdefs.Unsupported.Errorf("%s", info.GetWarning())
		}
		return info, err
	}
	go func() { failures <- choose(ctx, r, names, network.Kind, probeNetwork, &set.Network) }()
	err := errors.Join(<-failures, <-failures, <-failures, <-failures)
	if err == nil {
		err = set.check(r.Config.RequireKVM)
	}
	if err != nil {
		set.Close()
		return nil, err
	}
	return set, nil
}

// choose takes the first candidate whose probe succeeds.
func choose[Server, Client, Request, Info any](ctx context.Context, r Registry, names Names, kind plugin.Kind[Server, Client],
	probe func(Client, context.Context, *Request, ...grpc.CallOption) (*Info, error), chosen *Backend[Client, Info],
) error {
	specs, err := r.candidates(kind.Name, names[kind.Name])
	if err != nil {
		return err
	}
	var passed []error
	for _, spec := range specs {
		client, process, err := kind.Start(spec)
		if err != nil {
			return err
		}
		info, err := probe(client, ctx, new(Request))
		if err == nil {
			*chosen = Backend[Client, Info]{Name: spec.Name, Client: client, Info: info, Passed: passed, process: process}
			return nil
		}
		process.Close()
		passed = append(passed, fmt.Errorf("the %s backend %q cannot work here: %w", kind.Name, spec.Name, err))
	}
	return errors.Join(passed...)
}

func (s *Set) check(requireKVM *bool) error {
	offers := s.Hypervisor.Info
	switch {
	case !slices.Contains(offers.GetSourceKinds(), s.Memory.Info.GetSourceKind()):
		return errdefs.Unsupported.Errorf("the hypervisor %q cannot work with the memory backend %q: it does not restore from a %s",
			s.Hypervisor.Name, s.Memory.Name, s.Memory.Info.GetSourceKind())
	case !slices.Contains(offers.GetLinkKinds(), s.Network.Info.GetLinkKind()):
		return errdefs.Unsupported.Errorf("the hypervisor %q cannot work with the network backend %q: it does not take a %s",
			s.Hypervisor.Name, s.Network.Name, s.Network.Info.GetLinkKind())
	case s.Emulated() && requireKVM != nil && *requireKVM:
		return errdefs.Unsupported.Errorf("require_kvm is set, and %s", offers.GetNote())
	}
	return nil
}

// ConnectGuest returns a client for the agent in a VM.
func (s *Set) ConnectGuest(vm *hypervisor.VM) *guest.Client {
	if s.DialGuest != nil {
		return guest.NewClient(s.DialGuest(vm))
	}
	return guest.Connect(vm.GetChannel(), vm.GetChannelKind() == hypervisor.ChannelKind_CHANNEL_KIND_VSOCK)
}

// Emulated reports whether guests run without KVM, and so without a security boundary.
func (s *Set) Emulated() bool {
	return s.Hypervisor.Info.GetIsolation() != hypervisor.Isolation_ISOLATION_KVM
}

// Isolation is "kvm" or "emulated".
func (s *Set) Isolation() string {
	if s.Emulated() {
		return "emulated"
	}
	return "kvm"
}

// NetworkWarning says what may keep guests from the network and how to fix it, or is nil.
func (s *Set) NetworkWarning() error {
	links := s.Network
	if links.Info.GetLinkKind() == network.LinkKind_LINK_KIND_ISOLATED && len(links.Passed) > 0 {
		return fmt.Errorf("GUESTS HAVE NO NETWORK: %w", errors.Join(links.Passed...))
	}
	if warning := links.Info.GetWarning(); warning != "" {
		return fmt.Errorf("%s: %s", links.Name, warning)
	}
	return nil
}

// Names returns the backends that were chosen.
func (s *Set) Names() Names {
	return Names{"hypervisor": s.Hypervisor.Name, "memory": s.Memory.Name, "storage": s.Storage.Name, "network": s.Network.Name}
}

// Close ends the plugins. Their VMMs live on.
func (s *Set) Close() {
	s.Hypervisor.close()
	s.Memory.close()
	s.Storage.close()
	s.Network.close()
}
