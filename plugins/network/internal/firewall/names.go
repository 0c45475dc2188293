package firewall

import (
	"context"
	"net/netip"
	"slices"
	"sync"
	"time"

	"github.com/miekg/dns"
	"golang.org/x/sync/errgroup"

	"github.com/forkd/forkd/core/egress/policy"
	"github.com/forkd/forkd/core/plugin/network"
)

const (
	maxAddresses      = 4096
	maxNamesOfAddress = 16

	listedLifetime = 30 * time.Second
	listedTimeout  = 3 * time.Second
	listedAtOnce   = 16
)

// nameTable remembers what a guest has resolved. It ignores lifetimes, as many programs do.
type nameTable struct {
	mu sync.Mutex
	// When recent is full it becomes older, so an address that is still resolved is never dropped.
	recent, older map[netip.Addr][]string
}

func (t *nameTable) add(address netip.Addr, name string) {
	t.mu.Lock()
	defer t.mu.Unlock()
	// A copy, since callers of of may still read the last list.
	names := slices.DeleteFunc(slices.Clone(t.find(address)), func(known string) bool { return known == name })
	if t.recent == nil || len(t.recent) >= maxAddresses/2 {
		t.recent, t.older = map[netip.Addr][]string{}, t.recent
	}
	t.recent[address] = append(names[max(0, len(names)+1-maxNamesOfAddress):], name)
}

// of returns an address's names, the latest last.
func (t *nameTable) of(address netip.Addr) []string {
	t.mu.Lock()
	defer t.mu.Unlock()
	return t.find(address)
}

func (t *nameTable) find(address netip.Addr) []string {
	if names, ok := t.recent[address]; ok {
		return names
	}
	return t.older[address]
}

// listedHosts are the exact names in a policy and its secrets. They name an
// address that the guest did not get from this link: one that it remembers from
// before a fork, or tries in the place of a denied name.
type listedHosts struct {
	hosts []string

	mu       sync.Mutex
	names    map[netip.Addr][]string
	resolved time.Time
}

func listHosts(egress *policy.Policy, secrets []*network.Secret) *listedHosts {
	entries := slices.Concat(egress.Allow, egress.Deny)
	for _, secret := range secrets {
		for _, host := range secret.GetHosts() {
			// A secret's hosts gain nothing that the policy does not give.
			if entry, err := policy.ParseEntry(host); err == nil && egress.Resolves(entry.Host) {
				entries = append(entries, entry)
			}
		}
	}
	var hosts []string
	for _, entry := range entries {
		if entry.Host != "" && !entry.Wildcard {
			hosts = append(hosts, entry.Host)
		}
	}
	return &listedHosts{hosts: slices.Compact(slices.Sorted(slices.Values(hosts)))}
}

// at returns those of the hosts that have an address.
func (l *listedHosts) at(ctx context.Context, host *Host, address netip.Addr) []string {
	l.mu.Lock()
	defer l.mu.Unlock()
	if len(l.hosts) > 0 && time.Since(l.resolved) > listedLifetime {
		l.names, l.resolved = resolveAll(ctx, host, l.hosts), time.Now()
	}
	return l.names[address]
}

func resolveAll(ctx context.Context, host *Host, hosts []string) map[netip.Addr][]string {
	ctx, cancel := context.WithTimeout(ctx, listedTimeout)
	defer cancel()
	found := make([][]netip.Addr, len(hosts))
	var lookups errgroup.Group
	lookups.SetLimit(listedAtOnce)
	for i, name := range hosts {
		lookups.Go(func() error {
			reply, err := host.ask(ctx, dns.Fqdn(name), dns.TypeA)
			if err == nil {
				found[i] = addressesIn(reply)
			}
			return err
		})
	}
	_ = lookups.Wait() // a name without an answer has no address
	names := map[netip.Addr][]string{}
	for i, addresses := range found {
		for _, address := range addresses {
			names[address] = append(names[address], hosts[i])
		}
	}
	return names
}

func addressesIn(reply *dns.Msg) (addresses []netip.Addr) {
	for _, record := range reply.Answer {
		if a, isAddress := record.(*dns.A); isAddress {
			if address, ok := netip.AddrFromSlice(a.A.To4()); ok {
				addresses = append(addresses, address)
			}
		}
	}
	return addresses
}
