package enginetest

import (
	"context"
	"maps"
	"slices"

	"github.com/forkd/forkd/core/errdefs"
	"github.com/forkd/forkd/core/plugin/network"
)

const linkKind = network.LinkKind_LINK_KIND_TAP

type link struct {
	// egress is nil while the link is closed.
	egress  *network.PolicyRequest
	denials []*network.Denial
}

// Egress returns the policy and the secrets that the VM's link is open under, or nil if it is closed.
func (vm *VM) Egress() (egress *network.PolicyRequest) {
	vm.host.change(func() { egress = vm.host.links[vm.ID].egress })
	return egress
}

// CloseLink is the death of what enforces the VM's policy.
func (vm *VM) CloseLink() { vm.host.change(func() { vm.host.links[vm.ID].egress = nil }) }

// Deny adds to what the VM's link says it has refused.
func (vm *VM) Deny(denial *network.Denial) {
	vm.host.change(func() { vm.host.links[vm.ID].denials = append(vm.host.links[vm.ID].denials, denial) })
}

// fakeNetwork takes any policy and enforces none.
type fakeNetwork struct {
	network.UnimplementedNetworkServer
	*Host
}

func (f fakeNetwork) find(id string) (*link, error) {
	if found := f.links[id]; found != nil {
		return found, nil
	}
	return nil, errdefs.NotFound.Errorf("%s has no link", id)
}

func (f fakeNetwork) Prepare(_ context.Context, instance *network.Instance) (*network.Link, error) {
	if f.links[instance.GetId()] == nil {
		f.links[instance.GetId()] = &link{}
	}
	return &network.Link{Kind: linkKind}, nil
}

func (f fakeNetwork) Bind(ctx context.Context, request *network.PolicyRequest) (*network.Done, error) {
	return f.SetPolicy(ctx, request)
}

func (f fakeNetwork) SetPolicy(_ context.Context, request *network.PolicyRequest) (*network.Done, error) {
	found, err := f.find(request.GetId())
	if err == nil {
		found.egress = request
	}
	return &network.Done{}, err
}

func (f fakeNetwork) Wait(ctx context.Context, instance *network.Instance) (*network.Done, error) {
	found, err := f.find(instance.GetId())
	if err == nil {
		err = f.await(ctx, func() bool { return found.egress == nil })
	}
	return &network.Done{}, err
}

func (f fakeNetwork) Denials(_ context.Context, instance *network.Instance) (*network.DenialList, error) {
	found, err := f.find(instance.GetId())
	if err != nil {
		return nil, err
	}
	return &network.DenialList{Denials: found.denials}, nil
}

func (f fakeNetwork) Release(_ context.Context, instance *network.Instance) (*network.Done, error) {
	if f.vms[instance.GetId()].alive() {
		return nil, f.breach("the link of %s was released before its VMM ended", instance.GetId())
	}
	delete(f.links, instance.GetId())
	return &network.Done{}, nil
}

func (f fakeNetwork) List(context.Context, *network.ListRequest) (*network.Instances, error) {
	return &network.Instances{Ids: slices.Sorted(maps.Keys(f.links))}, nil
}
