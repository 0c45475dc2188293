package netns

import (
	"context"
	"errors"
	"fmt"
	"io"
	"net"
	"net/netip"
	"os"
	"slices"
	"sync"
	"sync/atomic"

	"github.com/florianl/go-nfqueue/v2"
	"github.com/google/nftables/expr"
	"github.com/google/nftables/xt"
	"github.com/mdlayher/netlink"
	"golang.org/x/sys/unix"
	"gvisor.dev/gvisor/pkg/tcpip/header"

	"github.com/forkd/forkd/core/base/host"
	"github.com/forkd/forkd/core/egress/policy"
	"github.com/forkd/forkd/plugins/network/internal/firewall"
)

// maxWaiting is how many first packets of one guest may wait for a verdict. More are dropped.
// Those of relayed connections wait for their servers, and must leave room for the others.
const maxWaiting = firewall.MaxPasses + 256

// enforcer is the helper's presence in a slot. Without one, the slot carries nothing.
type enforcer struct {
	firewall *firewall.Firewall
	inside   *os.File
	rules    nft
	queue    *nfqueue.Nfqueue
	quota    *quota
	relays   relays
	// sockets are closed with it.
	sockets []io.Closer
	stop    context.CancelFunc
	close   func()

	// closed is what the chain "private" holds.
	closed []netip.Prefix
	// deciding is held from a decision until its flow is tracked, so that a new policy misses none.
	deciding sync.Mutex
	// admittedAny is false until there can be a flow to end.
	admittedAny bool
}

func newEnforcer(outside *firewall.Host, namespace *os.File) (*enforcer, error) {
	ctx, stop := context.WithCancel(context.Background())
	e := &enforcer{firewall: firewall.New(outside), inside: namespace, stop: stop, closed: closedRanges(&policy.Policy{})}
	e.relays.firewall, e.relays.pending = e.firewall, map[attempt]*pendingConn{}
	e.close = sync.OnceFunc(e.leave)
	err := host.InNetworkNamespace(namespace, func() error {
		// What was admitted before must not flow again when the lease is back.
		earlier, err := forgetMatching(anyFlow)
		if err != nil {
			return fmt.Errorf("clearing the tracked connections: %w", err)
		}
		if err := e.installRules(); err != nil {
			return fmt.Errorf("loading the slot's rules: %w", err)
		}
		if e.quota, err = openQuota(); err != nil {
			return err
		}
		e.sockets = append(e.sockets, e.quota.count)
		if err := e.openQueue(ctx); err != nil {
			return fmt.Errorf("opening the slot's packet queue: %w", err)
		}
		return errors.Join(e.listen(), prod(earlier))
	})
	if err != nil {
		e.close()
		return nil, err
	}
	return e, nil
}

func (e *enforcer) leave() {
	e.firewall.Close()
	e.stop()
	for _, socket := range e.sockets {
		socket.Close()
	}
	e.rules.close()
}

func (e *enforcer) Firewall() *firewall.Firewall { return e.firewall }

// lacksQueue is set on a kernel that has the queue only as a target of iptables.
var lacksQueue atomic.Bool

func (e *enforcer) installRules() error {
	if !lacksQueue.Load() {
		if err := e.installWith(&expr.Queue{}); !errors.Is(err, unix.ENOENT) {
			return err
		}
		e.rules.close()
	}
	err := e.installWith(&expr.Target{Name: "NFQUEUE", Info: new(make(xt.Unknown, 8))})
	if err == nil {
		lacksQueue.Store(true)
	}
	return err
}

func (e *enforcer) installWith(queue expr.Any) (err error) {
	if e.rules, err = openNFT(); err != nil {
		return err
	}
	if err := e.rules.addOwnedTable(leaseTable); err != nil {
		return err
	}
	replaceTable(e.rules.Conn, slotTable)
	for _, chain := range slotChains(queue) {
		e.rules.addRules(e.rules.AddChain(chain.Chain), nil, chain.rules...)
	}
	if err := e.rules.Flush(); err != nil {
		return err
	}
	// The ends of a connection judge its windows better than a tracker in the middle.
	return sysctl("netfilter/nf_conntrack_tcp_be_liberal", "1")
}

func (e *enforcer) openQueue(ctx context.Context) (err error) {
	e.queue, err = nfqueue.Open(&nfqueue.Config{
		MaxQueueLen: maxWaiting, Copymode: nfqueue.NfQnlCopyPacket, MaxPacketLen: header.IPv4MaximumHeaderSize + header.TCPMinimumSize,
	})
	if err != nil {
		return err
	}
	e.sockets = append(e.sockets, e.queue)
	if err := e.queue.SetOption(netlink.NoENOBUFS, true); err != nil {
		return err
	}
	// Only its end stops the reading: a verdict on a packet that has gone is answered with an error too.
	return e.queue.RegisterWithErrorFunc(ctx, e.judge, func(error) int { return 0 })
}

func (e *enforcer) judge(packet nfqueue.Attribute) int {
	if packet.PacketID == nil || packet.Payload == nil {
		return 0
	}
	e.deciding.Lock()
	defer e.deciding.Unlock()
	id, mark := *packet.PacketID, uint32(markDenied)
	verdict := func(mark uint32) { _ = e.queue.SetVerdictWithOption(id, nfqueue.NfAccept, nfqueue.WithMark(mark)) }
	if flow, ok := startedFlow(*packet.Payload); ok && e.quota.spent() {
		e.firewall.DenyOverLimit(flow)
	} else if ok {
		switch e.firewall.Admit(flow) {
		case firewall.Allow:
			mark, e.admittedAny = markAllowed, true
		case firewall.Intercept:
			e.admittedAny = true
			ip := header.IPv4(*packet.Payload)
			if !e.relays.begin(attempt{header.TCP(ip[ip.HeaderLength():]).SourcePort(), flow.Destination}, verdict) {
				_ = e.queue.SetVerdict(id, nfqueue.NfDrop)
			}
			return 0
		case firewall.Deny:
		}
	}
	verdict(mark)
	return 0
}

func (e *enforcer) listen() error {
	resolver := netip.AddrPortFrom(firewall.Gateway, firewall.DNSPort)
	packets, err := net.ListenUDP("udp4", net.UDPAddrFromAddrPort(resolver))
	if err != nil {
		return err
	}
	e.sockets = append(e.sockets, packets)
	streams, err := net.ListenTCP("tcp4", net.TCPAddrFromAddrPort(resolver))
	if err != nil {
		return err
	}
	e.sockets = append(e.sockets, streams)
	intercepted, err := net.ListenTCP("tcp4", net.TCPAddrFromAddrPort(netip.AddrPortFrom(firewall.Gateway, proxyPort)))
	if err != nil {
		return err
	}
	e.sockets = append(e.sockets, intercepted)
	e.firewall.ServeDNS(packets, streams)
	go e.relays.serve(intercepted)
	return nil
}

// Enforce has nothing to tell the kernel of most policies, since each flow is asked about.
func (e *enforcer) Enforce(policy *policy.Policy) error {
	if closed := closedRanges(policy); !slices.Equal(closed, e.closed) {
		e.rules.FlushChain(privateChain)
		e.rules.addRules(privateChain, nil, privateRules(policy)...)
		if err := e.rules.Flush(); err != nil {
			return fmt.Errorf("changing the slot's rules: %w", err)
		}
		e.closed = closed
	}
	e.deciding.Lock()
	defer e.deciding.Unlock()
	if !e.admittedAny {
		return nil
	}
	return endFlows(e.inside, e.firewall)
}
