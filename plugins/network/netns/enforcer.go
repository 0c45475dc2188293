package netns

import (
	"context"
	"errors"
	"fmt"
	"io"
	"log/slog"
	"net"
	"net/netip"
	"os"
	"slices"
	"strings"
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
	inside *os.File
	rules  nft
	queue  *nfqueue.Nfqueue
	// queueStatus is the kernel's line about the queue.
	queueStatus *os.File
	stop        context.CancelFunc
	close       func()

	// deciding guards the rest. It is held from a decision until its flow is tracked, so that a new policy misses none.
	deciding sync.Mutex
	firewall *firewall.Firewall
	policy   *policy.Policy
	// steps are what is left to do before the slot can carry a packet.
	steps    []func() error
	warned   bool
	hasRules bool
	quota    *quota
	relays   relays
	// sockets are closed with it.
	sockets []io.Closer
	// admittedAny is false until there can be a flow to end.
	admittedAny bool
}

// newEnforcer is for a thread in the namespace. The slot's rules come before addExit, which would otherwise let everything out.
func newEnforcer(outside *firewall.Host, namespace *os.File, addExit func() error) (_ *enforcer, err error) {
	ctx, stop := context.WithCancel(context.Background())
	e := &enforcer{firewall: firewall.New(outside), policy: &policy.Policy{}, inside: namespace, stop: stop}
	e.steps, e.close = []func() error{func() error { return host.InNetworkNamespace(namespace, e.arm) }, addExit}, sync.OnceFunc(e.leave)
	e.deciding.Lock()
	if err = e.holdPackets(); err == nil {
		err = e.openQueue(ctx)
	}
	if e.deciding.Unlock(); err != nil {
		e.close()
		return nil, fmt.Errorf("opening the slot's packet queue: %w", err)
	}
	return e, nil
}

func (e *enforcer) leave() {
	e.firewall.Close()
	e.stop()
	e.deciding.Lock()
	e.steps, e.warned = []func() error{func() error { return net.ErrClosed }}, true
	e.deciding.Unlock() // closing the queue waits for its reader, which may want the lock
	closeAll(e.sockets)
	e.rules.close()
}

func closeAll(sockets []io.Closer) {
	for _, socket := range sockets {
		socket.Close()
	}
}

// scrub is for after the guest has ended. It reports false if that ever sent a packet. Otherwise the firewall
// holds all that the slot knows of the guest, and is replaced.
func (e *enforcer) scrub(outside *firewall.Host) bool {
	e.deciding.Lock()
	defer e.deciding.Unlock()
	// The kernel's count includes a packet that has not been read yet.
	const packetsField = 7
	var line [128]byte
	size, _ := e.queueStatus.ReadAt(line[:], 0)
	if fields := strings.Fields(string(line[:size])); e.hasRules || len(fields) <= packetsField || fields[packetsField] != "0" {
		return false
	}
	e.firewall, e.policy = firewall.New(outside), &policy.Policy{}
	return true
}

// lacksQueue is set on a kernel that has the queue only as a target of iptables.
var lacksQueue atomic.Bool

func queueStatement(legacy bool) expr.Any {
	if legacy {
		return &expr.Target{Name: "NFQUEUE", Info: new(make(xt.Unknown, 8))}
	}
	return &expr.Queue{}
}

func (e *enforcer) holdPackets() error {
	if !lacksQueue.Load() {
		if err := e.holdWith(queueStatement(false)); !errors.Is(err, unix.ENOENT) {
			return err
		}
		e.rules.close()
	}
	err := e.holdWith(queueStatement(true))
	if err == nil {
		lacksQueue.Store(true)
	}
	return err
}

func (e *enforcer) holdWith(queue expr.Any) (err error) {
	if e.rules, err = openNFT(); err != nil {
		return err
	}
	if err := e.rules.addOwnedTable(leaseTable); err != nil {
		return err
	}
	early := earlyChain(queue)
	e.rules.addRules(e.rules.AddChain(early.Chain), nil, early.rules...)
	return e.rules.Flush()
}

// connect does now what would wait for the guest's first packet.
func (e *enforcer) connect() error {
	e.deciding.Lock()
	defer e.deciding.Unlock()
	return e.finishSteps()
}

func (e *enforcer) finishSteps() error {
	for ; len(e.steps) > 0; e.steps = e.steps[1:] {
		if err := e.steps[0](); err != nil {
			return err
		}
	}
	return nil
}

// arm gives the slot its rules, and the servers that those lead to.
func (e *enforcer) arm() error {
	// What an earlier helper admitted must not flow again when the lease is back.
	earlier, err := forgetMatching(anyFlow)
	if err != nil {
		return fmt.Errorf("clearing the tracked connections: %w", err)
	}
	if !e.hasRules {
		queue := queueStatement(lacksQueue.Load())
		replaceTable(e.rules.Conn, slotTable)
		for _, chain := range slotChains(queue, e.policy) {
			e.rules.addRules(e.rules.AddChain(chain.Chain), nil, chain.rules...)
		}
		// The chain stays, since the kernel drops the queued packets when a hook goes.
		e.rules.FlushChain(earlyChain(queue).Chain)
		if err := e.rules.Flush(); err != nil {
			return fmt.Errorf("loading the slot's rules: %w", err)
		}
		e.hasRules = true
	}
	// The ends of a connection judge its windows better than a tracker in the middle.
	if err := errors.Join(sysctl("netfilter/nf_conntrack_tcp_be_liberal", "1"), prod(earlier)); err != nil {
		return err
	}
	if e.quota, err = openQuota(); err != nil {
		return err
	}
	sockets, err := e.listen()
	if sockets = append(sockets, e.quota.count); err != nil {
		closeAll(sockets)
		return err
	}
	e.sockets = append(e.sockets, sockets...)
	return nil
}

func (e *enforcer) openQueue(ctx context.Context) (err error) {
	e.queue, err = nfqueue.Open(&nfqueue.Config{
		MaxQueueLen: maxWaiting, Copymode: nfqueue.NfQnlCopyPacket, MaxPacketLen: header.IPv4MaximumHeaderSize + header.TCPMinimumSize,
	})
	if err != nil {
		return err
	}
	e.sockets = append(e.sockets, e.queue)
	if e.queueStatus, err = os.Open("/proc/thread-self/net/netfilter/nfnetlink_queue"); err != nil {
		return err
	}
	e.sockets = append(e.sockets, e.queueStatus)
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
	if err := e.finishSteps(); err != nil { // the next packet tries again
		if !e.warned {
			slog.Warn("a guest's network slot cannot be connected", "error", err)
		}
		e.warned = true
		_ = e.queue.SetVerdict(id, nfqueue.NfDrop)
		return 0
	}
	if packet.Mark != nil && *packet.Mark == markEarly { // the chain "ask" sends it here again
		verdict(markDenied)
		return 0
	}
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

// listen returns the sockets that it has opened, also with an error.
func (e *enforcer) listen() ([]io.Closer, error) {
	resolver := netip.AddrPortFrom(firewall.Gateway, firewall.DNSPort)
	packets, err := net.ListenUDP("udp4", net.UDPAddrFromAddrPort(resolver))
	if err != nil {
		return nil, err
	}
	streams, err := net.ListenTCP("tcp4", net.TCPAddrFromAddrPort(resolver))
	if err != nil {
		return []io.Closer{packets}, err
	}
	intercepted, err := net.ListenTCP("tcp4", net.TCPAddrFromAddrPort(netip.AddrPortFrom(firewall.Gateway, proxyPort)))
	if err != nil {
		return []io.Closer{packets, streams}, err
	}
	e.firewall.ServeDNS(packets, streams)
	e.relays.firewall, e.relays.pending = e.firewall, map[attempt]*pendingConn{}
	go e.relays.serve(intercepted)
	return []io.Closer{packets, streams, intercepted}, nil
}

// Enforce has nothing to tell the kernel of most policies, since each flow is asked about.
func (e *enforcer) Enforce(next *policy.Policy) error {
	e.deciding.Lock()
	defer e.deciding.Unlock()
	if e.hasRules && !slices.Equal(closedRanges(next), closedRanges(e.policy)) {
		e.rules.FlushChain(privateChain)
		e.rules.addRules(privateChain, nil, privateRules(next)...)
		if err := e.rules.Flush(); err != nil {
			return fmt.Errorf("changing the slot's rules: %w", err)
		}
	}
	if e.policy = next; !e.admittedAny {
		return nil
	}
	return endFlows(e.inside, e.firewall)
}
