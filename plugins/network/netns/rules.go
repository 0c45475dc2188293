package netns

import (
	"encoding/binary"
	"net"
	"net/netip"
	"slices"

	"github.com/google/nftables"
	"github.com/google/nftables/expr"
	"golang.org/x/sys/unix"

	"github.com/forkd/forkd/core/egress/policy"
	"github.com/forkd/forkd/plugins/network/internal/firewall"
)

// The marks of a packet in a slot. The helper gives one of the first three as its verdict.
const (
	markDenied = iota
	markAllowed
	markIntercepted
	markLeased
	// markEarly is on a packet that came before the slot had its rules.
	markEarly
)

// proxyPort is where the helper takes intercepted connections, at the gateway.
const proxyPort = 443

var (
	slotTable = &nftables.Table{Name: "forkd", Family: nftables.TableFamilyIPv4}
	// leaseTable belongs to the helper's socket, so the kernel removes it when the helper dies.
	leaseTable   = &nftables.Table{Name: "lease", Family: nftables.TableFamilyIPv4}
	privateChain = &nftables.Chain{Name: "private", Table: slotTable}
)

// rule is a list of matches, and then what to do.
type rule = []expr.Any

type chain struct {
	*nftables.Chain
	rules []rule
}

func hooked(table *nftables.Table, name string, kind nftables.ChainType, hook *nftables.ChainHook, priority nftables.ChainPriority, rules ...rule) chain {
	return chain{&nftables.Chain{Table: table, Name: name, Type: kind, Hooknum: hook, Priority: &priority}, rules}
}

// earlyChain is all that a new slot has. It holds the guest's packets in the queue while the other chains are made.
// It comes before them all, so a packet that is let go still passes through each.
func earlyChain(queue expr.Any) chain {
	return hooked(leaseTable, "early", nftables.ChainTypeFilter, nftables.ChainHookPrerouting, *nftables.ChainPriorityConntrackDefrag-1,
		then(queue, fromGuest, setMark(markEarly)))
}

// slotChains are the same in every slot and under every policy, but for the chain "private".
// The statement queue hands a packet to the helper, and drops it if there is none.
func slotChains(queue expr.Any, egress *policy.Policy) []chain {
	const filter, nat = nftables.ChainTypeFilter, nftables.ChainTypeNAT
	afterTracking, translation := *nftables.ChainPriorityMangle, *nftables.ChainPriorityNATDest
	toPrivate := &expr.Verdict{Kind: expr.VerdictGoto, Chain: privateChain.Name}
	return []chain{
		{privateChain, privateRules(egress)},
		hooked(slotTable, "ask", filter, nftables.ChainHookPrerouting, afterTracking,
			then(drop, fromGuest, address(sourceOffset, expr.CmpOpNeq, netip.PrefixFrom(firewall.Guest, 32))),
			then(accept, admitted),
			then(drop, tracked(expr.CtKeySTATE, expr.CtStateBitINVALID)),
			then(queue, fromGuest),
		),
		// A verdict ends its chain, so another acts on it. What is new and comes from outside has no mark.
		hooked(slotTable, "obey", filter, nftables.ChainHookPrerouting, afterTracking+1,
			then(accept, admitted),
			then(toPrivate, fromGuest, marked(markAllowed)),
			then(toPrivate, fromGuest, marked(markIntercepted)),
			then(&expr.Reject{Type: unix.NFT_REJECT_TCP_RST}, isTCP),
			then(&expr.Reject{Type: unix.NFT_REJECT_ICMP_UNREACH, Code: portUnreachable}),
		),
		hooked(slotTable, "intercept", nat, nftables.ChainHookPrerouting, translation,
			then(&expr.Redir{RegisterProtoMin: 1}, marked(markIntercepted), isTCP, load(binary.BigEndian.AppendUint16(nil, proxyPort))),
		),
		hooked(leaseTable, "lease", filter, nftables.ChainHookForward, -1, setMark(markLeased)),
		hooked(slotTable, "forward", filter, nftables.ChainHookForward, 0, then(accept, marked(markLeased)), then(drop)),
		// Random ports, since the host still tracks the flows of the slot's last guest, which began just like this one.
		hooked(slotTable, "leave", nat, nftables.ChainHookPostrouting, *nftables.ChainPriorityNATSource,
			then(&expr.Masq{FullyRandom: true}, device(expr.MetaKeyOIFNAME, exitName+"\x00")),
		),
	}
}

// closedRanges are the private ranges of which a policy opens nothing.
func closedRanges(egress *policy.Policy) []netip.Prefix {
	return slices.DeleteFunc(slices.Clone(policy.Private), func(private netip.Prefix) bool {
		return !private.Addr().Is4() || slices.ContainsFunc(egress.Allow, func(e policy.Entry) bool {
			return e.OpensPrivate() && private.Overlaps(e.Prefix)
		})
	})
}

// privateRules are a second line: they hold even if the helper's verdict is wrong.
func privateRules(egress *policy.Policy) []rule {
	rules := []rule{then(accept, address(destinationOffset, expr.CmpOpEq, netip.PrefixFrom(firewall.Gateway, 32)))}
	for _, closed := range closedRanges(egress) {
		rules = append(rules, then(drop, address(destinationOffset, expr.CmpOpEq, closed)))
	}
	return rules
}

// replaceTable queues the removal of a table, whether or not there is one, and its return as an empty one.
func replaceTable(batch *nftables.Conn, table *nftables.Table) {
	batch.DelTable(batch.AddTable(table))
	batch.AddTable(table)
}

const (
	sourceOffset, destinationOffset = 12, 16
	portUnreachable                 = 3
	statusConfirmed                 = 1 << 3
)

var (
	accept    = &expr.Verdict{Kind: expr.VerdictAccept}
	drop      = &expr.Verdict{Kind: expr.VerdictDrop}
	isTCP     = equals(expr.MetaKeyL4PROTO, []byte{unix.IPPROTO_TCP})
	fromGuest = device(expr.MetaKeyIIFNAME, tapName+"\x00")
	// admitted matches the flows whose first packet passed every chain, and the ICMP errors about them.
	admitted = tracked(expr.CtKeySTATUS, statusConfirmed)
)

func then(action expr.Any, matches ...rule) rule { return append(slices.Concat(matches...), action) }

func native(value uint32) []byte { return binary.NativeEndian.AppendUint32(nil, value) }

func load(value []byte) rule { return rule{&expr.Immediate{Register: 1, Data: value}} }

func equals(key expr.MetaKey, value []byte) rule {
	return rule{&expr.Meta{Key: key, Register: 1}, &expr.Cmp{Register: 1, Data: value}}
}

func marked(mark uint32) rule { return equals(expr.MetaKeyMARK, native(mark)) }

func setMark(mark uint32) rule {
	return then(&expr.Meta{Key: expr.MetaKeyMARK, SourceRegister: true, Register: 1}, load(native(mark)))
}

// device matches the start of a name, which is all of it if it ends in a zero byte.
func device(key expr.MetaKey, start string) rule { return equals(key, []byte(start)) }

func masked(mask []byte, op expr.CmpOp, value []byte) rule {
	return rule{
		&expr.Bitwise{SourceRegister: 1, DestRegister: 1, Len: 4, Mask: mask, Xor: native(0)},
		&expr.Cmp{Register: 1, Op: op, Data: value},
	}
}

func tracked(key expr.CtKey, bit uint32) rule {
	return append(rule{&expr.Ct{Key: key, Register: 1}}, masked(native(bit), expr.CmpOpNeq, native(0))...)
}

func address(offset uint32, op expr.CmpOp, prefix netip.Prefix) rule {
	field := &expr.Payload{DestRegister: 1, Base: expr.PayloadBaseNetworkHeader, Offset: offset, Len: 4}
	return append(rule{field}, masked(net.CIDRMask(prefix.Bits(), 32), op, prefix.Addr().AsSlice())...)
}

// clampSegments lowers the segment size in a TCP handshake to what its route carries. A guest's link has an MTU of 1500,
// a VPN or a cloud's network often has less, and many servers never hear that their packets were too large.
func clampSegments(match rule) rule {
	const flagsOffset, syn, maxSegmentOption = 13, 0x02, 2
	return slices.Concat(match, isTCP, rule{
		&expr.Payload{DestRegister: 1, Base: expr.PayloadBaseTransportHeader, Offset: flagsOffset, Len: 1},
		&expr.Bitwise{SourceRegister: 1, DestRegister: 1, Len: 1, Mask: []byte{syn}, Xor: []byte{0}},
		&expr.Cmp{Register: 1, Op: expr.CmpOpNeq, Data: []byte{0}},
		&expr.Rt{Register: 1, Key: expr.RtTCPMSS},
		&expr.Byteorder{SourceRegister: 1, DestRegister: 1, Op: expr.ByteorderHton, Len: 2, Size: 2},
		&expr.Exthdr{SourceRegister: 1, Op: expr.ExthdrOpTcpopt, Type: maxSegmentOption, Offset: 2, Len: 2},
	})
}
