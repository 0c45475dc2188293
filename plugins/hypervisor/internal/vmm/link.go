package vmm

import (
	"fmt"
	"os"

	"github.com/forkd/forkd/core/base/fsutil"
	"github.com/forkd/forkd/core/base/host"
	"github.com/forkd/forkd/core/plugin/network"
)

// inLinkNamespace runs start on a spare thread, in the network namespace of the link's tap if it has one.
func (v *VMM) inLinkNamespace(start func() error) error {
	namespace, err := v.openLinkNamespace()
	if err != nil {
		return err
	} else if namespace == nil {
		return host.OnSpareThread(start)
	}
	defer namespace.Close()
	return host.InNetworkNamespace(namespace, start)
}

// openLinkNamespace returns nil for a link that has none.
func (v *VMM) openLinkNamespace() (namespace *os.File, err error) {
	if v.Link.Kind == network.LinkKind_LINK_KIND_TAP {
		if namespace, err = os.Open(v.Link.Namespace); err != nil {
			err = fmt.Errorf("the link's network namespace: %w", err)
		}
	}
	return namespace, err
}

// OfferOwnTap describes, at the link's endpoint, the tap that a started VMM will make in its own namespace.
func (v *VMM) OfferOwnTap(name string) error {
	namespace, err := host.NetworkNamespaceOf(v.Pid())
	if err != nil {
		return err
	}
	return fsutil.ReplaceJSON(v.Link.Endpoint, network.OwnTap{Pid: v.Pid(), Namespace: namespace, Name: name})
}
