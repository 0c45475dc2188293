package vmm

import (
	"fmt"
	"os"

	"github.com/forkd/forkd/core/base/fsutil"
	"github.com/forkd/forkd/core/base/host"
	"github.com/forkd/forkd/core/plugin/network"
	"github.com/forkd/forkd/plugins/hypervisor/internal/jail"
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
	namespace, err := l.openNamespace()
	if err != nil {
		return err
	} else if namespace == nil {
		return start()
	}
	defer namespace.Close()
	return host.InNetworkNamespace(namespace, start)
}

// openNamespace returns nil for a link that has none.
func (l Link) openNamespace() (namespace *os.File, err error) {
	if l.Kind == network.LinkKind_LINK_KIND_TAP {
		if namespace, err = os.Open(l.Namespace); err != nil {
			err = fmt.Errorf("the link's network namespace: %w", err)
		}
	}
	return namespace, err
}

// OpenTap attaches to the link's tap, for a VMM that inherits it. Its frames have no header.
func (l Link) OpenTap() (tap *os.File, err error) {
	err = l.within(func() (err error) {
		tap, err = jail.OpenTap(l.Tap)
		return err
	})
	return tap, err
}

// OfferOwnTap describes, at the link's endpoint, the tap that a started VMM will make in its own namespace.
func (v *VMM) OfferOwnTap(name string) error {
	namespace, err := host.NetworkNamespaceOf(v.Pid())
	if err != nil {
		return err
	}
	return fsutil.ReplaceJSON(v.Link.Endpoint, network.OwnTap{Pid: v.Pid(), Namespace: namespace, Name: name})
}
