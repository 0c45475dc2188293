package vmm

import (
	"encoding/json"
	"fmt"
	"os"

	"github.com/forkd/forkd/core/host"
	"github.com/forkd/forkd/core/plugin/network"
)

// Link is a network.Link, as a VMM's record keeps it.
type Link struct {
	Kind      network.LinkKind `json:"kind"`
	Namespace string           `json:"namespace,omitempty"`
	Tap       string           `json:"tap,omitempty"`
	Endpoint  string           `json:"endpoint,omitempty"`
}

func linkOf(link *network.Link) Link {
	return Link{Kind: link.GetKind(), Namespace: link.GetNamespace(), Tap: link.GetTap(), Endpoint: link.GetEndpoint()}
}

// within runs start in the network namespace of the link's tap, if it has one.
func (l Link) within(start func() error) error {
	if l.Kind != network.LinkKind_LINK_KIND_TAP {
		return start()
	}
	namespace, err := os.Open(l.Namespace)
	if err != nil {
		return fmt.Errorf("the link's network namespace: %w", err)
	}
	defer namespace.Close()
	return host.InNetworkNamespace(namespace, start)
}

// OfferOwnTap describes, at the link's endpoint, the tap that a started VMM will make in its own namespace.
func (v *VMM) OfferOwnTap(name string) error {
	namespace, err := host.NetworkNamespaceOf(v.Pid())
	if err != nil {
		return err
	}
	data, err := json.Marshal(network.OwnTap{Pid: v.Pid(), Namespace: namespace, Name: name})
	if err != nil {
		return err
	}
	return os.WriteFile(v.Link.Endpoint, data, 0o600)
}
