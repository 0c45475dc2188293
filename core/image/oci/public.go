package oci

import (
	"net"
	"net/http"
	"net/netip"
	"slices"
	"syscall"
	"time"

	"github.com/google/go-containerregistry/pkg/v1/remote"

	"github.com/forkd/forkd/core/egress/policy"
	"github.com/forkd/forkd/core/errdefs"
)

// publicTransport checks each address as it is dialled, so that neither a name, a redirect nor a
// token service leads a tenant inside. It uses no proxy, which would dial unchecked.
var publicTransport = func() *http.Transport {
	transport := remote.DefaultTransport.(*http.Transport).Clone()
	transport.Proxy = nil
	transport.DialContext = (&net.Dialer{Timeout: 30 * time.Second, Control: refusePrivate}).DialContext
	return transport
}()

// errPrivate does not name the address, which a tenant could otherwise learn of any internal name.
var errPrivate = errdefs.Forbidden.Errorf("a registry on the host or its private network is for the administrator alone")

func refusePrivate(_, address string, _ syscall.RawConn) error {
	target, err := netip.ParseAddrPort(address)
	if err != nil {
		return err
	}
	own, err := net.InterfaceAddrs()
	if err != nil {
		return err
	}
	isOwn := func(a net.Addr) bool {
		network, ok := a.(*net.IPNet)
		return ok && network.IP.Equal(target.Addr().AsSlice())
	}
	if public, _ := new(policy.Policy).Decide(target, nil); !public || slices.ContainsFunc(own, isOwn) {
		return errPrivate
	}
	return nil
}
