package firewall

import (
	"context"
	"errors"
	"fmt"
	"net"
	"net/netip"
	"slices"
	"strings"
	"time"

	"github.com/miekg/dns"
	"github.com/vishvananda/netlink"
	"golang.org/x/sys/unix"

	"github.com/forkd/forkd/core/errdefs"
)

// resolverTimeout is for each upstream resolver. A guest gives up after five seconds.
const resolverTimeout = 2 * time.Second

// Host is the outside, as the helper's own network namespace has it.
type Host struct {
	configured []string
	// resolvConf is read if no resolver is configured.
	resolvConf string
}

// NewHost takes a list of resolvers, separated by commas, each an address with an optional port.
// An empty one means those of the host's resolv.conf, and "none" that no query leaves.
func NewHost(resolvers string) (*Host, error) {
	if resolvers == "none" {
		return &Host{}, nil
	}
	host := &Host{resolvConf: "/etc/resolv.conf"}
	for _, entry := range strings.FieldsFunc(resolvers, func(r rune) bool { return r == ',' || r == ' ' }) {
		if address, err := netip.ParseAddr(entry); err == nil {
			entry = netip.AddrPortFrom(address, DNSPort).String()
		} else if _, err := netip.ParseAddrPort(entry); err != nil {
			return nil, errdefs.Invalid.Errorf("the resolver %.100q is not an address with an optional port", entry)
		}
		host.configured = append(host.configured, entry)
	}
	return host, nil
}

// resolvers reads the file every time, since it changes when the host joins another network.
func (h *Host) resolvers() ([]string, error) {
	if len(h.configured) > 0 {
		return h.configured, nil
	}
	if h.resolvConf == "" {
		return nil, errors.New("there is no resolver")
	}
	config, err := dns.ClientConfigFromFile(h.resolvConf)
	if err != nil {
		return nil, err
	}
	var resolvers []string
	for _, server := range config.Servers {
		if _, err := netip.ParseAddr(server); err == nil {
			resolvers = append(resolvers, net.JoinHostPort(server, config.Port))
		}
	}
	if len(resolvers) == 0 {
		return nil, fmt.Errorf("%s names no resolver", h.resolvConf)
	}
	return resolvers, nil
}

// ask sends a query of its own making, so that nothing of the guest's but the name and the type leaves.
func (h *Host) ask(ctx context.Context, name string, kind uint16) (*dns.Msg, error) {
	resolvers, err := h.resolvers()
	query := new(dns.Msg).SetQuestion(name, kind).SetEdns0(dns.DefaultMsgSize, false)
	for _, resolver := range resolvers {
		var reply *dns.Msg
		reply, _, err = (&dns.Client{Timeout: resolverTimeout}).ExchangeContext(ctx, query, resolver)
		if err == nil && reply.Truncated {
			reply, _, err = (&dns.Client{Net: "tcp", Timeout: resolverTimeout}).ExchangeContext(ctx, query, resolver)
		}
		if err != nil {
			continue
		}
		if reply.Rcode == dns.RcodeSuccess || reply.Rcode == dns.RcodeNameError {
			return reply, nil
		}
		err = fmt.Errorf("%s answered %s", resolver, dns.RcodeToString[reply.Rcode])
	}
	return nil, err
}

// owns reports whether the host would deliver to itself what is sent to an
// address. It asks the kernel every time, and in doubt says yes.
func (h *Host) owns(address netip.Addr) bool {
	routes, err := netlink.RouteGet(address.AsSlice())
	if errors.Is(err, unix.ENETUNREACH) || errors.Is(err, unix.EHOSTUNREACH) {
		return false
	}
	return err != nil || slices.ContainsFunc(routes, func(route netlink.Route) bool { return route.Type != unix.RTN_UNICAST })
}
