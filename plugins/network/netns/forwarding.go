package netns

import (
	"crypto/sha256"
	"errors"
	"fmt"
	"os"
	"slices"
	"strings"

	"github.com/google/nftables"
	"github.com/google/nftables/expr"
	"github.com/vishvananda/netlink"

	"github.com/forkd/forkd/core/base/fsutil"
)

// The kernel forwards a packet if the interface that it came in on has forwarding on.
// Replies to guests may come in on any. So forkd turns it on for each that has it
// off, behind a guard that drops all but those replies. It never writes ip_forward.

const (
	// borrowed is what forkd writes to turn an interface's forwarding on; any number but 0
	// does that. So every daemon can tell which to guard and to turn off again, even after
	// a crash, and whoever writes 1 there or to ip_forward takes the interface back.
	borrowed = "107"
	// guardName is a table that all daemons share, and that outlasts a helper's death.
	// Each helper has a copy, named with its owner, that outlasts a flush of the firewall.
	guardName = "forkd-guard"
)

var sharedGuard = &nftables.Table{Name: guardName, Family: nftables.TableFamilyIPv4}

// ensureForwarding guards an interface before it turns its forwarding on.
func (h *hostRules) ensureForwarding(host nft) error {
	names, err := interfaceNames()
	if err != nil {
		return err
	}
	var guarded []netlink.Link
	var off []string
	for _, name := range names {
		if name == "lo" || strings.HasPrefix(name, devicePrefix) {
			continue
		}
		if state := forwardingOf(name); state == "0" || state == borrowed {
			link, err := netlink.LinkByName(name)
			if errors.As(err, new(netlink.LinkNotFoundError)) {
				continue
			} else if err != nil {
				return err
			}
			guarded = append(guarded, link)
			if state == "0" {
				off = append(off, name)
			}
		}
	}
	if err := h.guard(host, guarded); err != nil {
		return err
	}
	for _, name := range off {
		err = errors.Join(err, setForwarding(name, borrowed))
	}
	// Writing 0 to ip_forward turns off the slots' veths too.
	for _, name := range names {
		if strings.HasPrefix(name, h.owner.devices()) && forwardingOf(name) == "0" {
			err = errors.Join(err, setForwarding(name, "1"))
		}
	}
	return err
}

func (h *hostRules) guard(host nft, links []netlink.Link) (err error) {
	if h.ownGuard == nil && len(links) > 0 {
		if h.holder, err = openNFT(); err != nil {
			return err
		}
		own := &nftables.Table{Name: guardName + "-" + string(h.owner), Family: nftables.TableFamilyIPv4}
		if err := h.holder.addOwnedTable(own); err != nil {
			h.holder.close()
			return err
		}
		h.ownGuard = own
	}
	if h.ownGuard != nil {
		return errors.Join(loadGuard(h.holder, h.ownGuard, links), loadGuard(host, sharedGuard, links))
	}
	// An earlier helper's guard may cover interfaces that have been taken back since.
	if _, absent := host.ListTable(guardName); absent == nil {
		return loadGuard(host, sharedGuard, nil)
	}
	return nil
}

// loadGuard changes nothing if the table already guards those interfaces.
func loadGuard(host nft, table *nftables.Table, links []netlink.Link) error {
	isReply := tracked(expr.CtKeySTATE, expr.CtStateBitESTABLISHED|expr.CtStateBitRELATED)
	rules := []rule{then(accept, device(expr.MetaKeyOIFNAME, devicePrefix), isReply)}
	digest := sha256.New()
	for _, link := range links {
		index := native(uint32(link.Attrs().Index))
		digest.Write(index)
		// With br_netfilter, what a bridge switches between its own ports comes by here too.
		if link.Type() == "bridge" {
			rules = append(rules, then(accept, equals(expr.MetaKeyIIF, index), equals(expr.MetaKeyOIF, index)))
		}
		rules = append(rules, then(drop, equals(expr.MetaKeyIIF, index)))
	}
	comment := fmt.Sprintf("forkd: only replies to guests (%.6x)", digest.Sum(nil))
	forward := hooked(table, "forward", nftables.ChainTypeFilter, nftables.ChainHookForward, *nftables.ChainPriorityFilter).Chain
	if found, err := host.commented(forward, comment); err == nil && len(found) == len(rules) {
		return nil
	}
	if table == sharedGuard {
		host.AddTable(table)
	}
	host.FlushChain(host.AddChain(forward))
	host.addRules(forward, commentData(comment), rules...)
	return host.Flush()
}

func (h *hostRules) dropOwnGuard() {
	if h.ownGuard != nil {
		h.holder.DelTable(h.ownGuard)
		_ = h.holder.Flush() // closing removes it too, but not at once
		h.holder.close()
	}
}

// restoreForwarding turns off what forkd turned on, and then removes the guard, unless a helper still needs both.
func restoreForwarding(host nft) error {
	tables, err := host.ListTablesOfFamily(nftables.TableFamilyIPv4)
	if err != nil || slices.ContainsFunc(tables, func(t *nftables.Table) bool { return strings.HasPrefix(t.Name, guardName+"-") }) {
		return err
	}
	names, err := interfaceNames()
	for _, name := range names {
		if forwardingOf(name) == borrowed {
			err = errors.Join(err, setForwarding(name, "0"))
		}
	}
	if err != nil || !slices.ContainsFunc(tables, func(t *nftables.Table) bool { return t.Name == guardName }) {
		return err
	}
	host.DelTable(host.AddTable(sharedGuard))
	return host.Flush()
}

const interfaceSettings = "/proc/sys/net/ipv4/conf/"

// interfaceNames is sorted, so that every daemon makes the same guard.
func interfaceNames() ([]string, error) {
	names, err := fsutil.Names(interfaceSettings)
	return slices.DeleteFunc(names, func(name string) bool { return name == "all" || name == "default" }), err
}

// forwardingOf is empty for an interface that has gone.
func forwardingOf(name string) string { return fsutil.Text(interfaceSettings + name + "/forwarding") }

func setForwarding(name, state string) error {
	if err := sysctl("ipv4/conf/"+name+"/forwarding", state); !errors.Is(err, os.ErrNotExist) {
		return err
	}
	return nil
}
