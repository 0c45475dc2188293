package netns

import (
	"errors"
	"fmt"
	"log/slog"
	"os"
	"slices"
	"time"

	"github.com/google/nftables"
	"github.com/google/nftables/expr"
)

// repairInterval is how soon guests get their network back after the host's firewall was reloaded.
const repairInterval = 2 * time.Second

// hostRules keeps what slots need of the host's rules. None of it enforces a
// policy, so whoever removes it can only cut guests off.
type hostRules struct {
	owner owner
	// ownGuard lasts as long as the connection holder. Both are unset until there is something to guard.
	ownGuard *nftables.Table
	holder   nft
	// stopping is received from only between repairs.
	stopping chan struct{}
	// checked is the last generation of the rules that was in order.
	checked string
	failing bool
}

func startHostRules(owner owner) (*hostRules, error) {
	h := &hostRules{owner: owner, stopping: make(chan struct{})}
	if err := errors.Join(withNFT(h.ensureTable), withNFT(h.ensureForwarding)); err != nil {
		h.dropOwnGuard()
		return nil, err
	}
	h.repair()
	go h.keep()
	return h, nil
}

// withNFT uses a new connection, so that no failure leaves answers in one that is used again.
func withNFT(work func(nft) error) error {
	host, err := openNFT()
	if err != nil {
		return err
	}
	defer host.close()
	return work(host)
}

func (h *hostRules) keep() {
	for {
		select {
		case <-h.stopping:
			return
		case <-time.After(repairInterval):
			h.repair()
		}
	}
}

func (h *hostRules) stop() {
	h.stopping <- struct{}{}
	h.dropOwnGuard()
}

// repair looks at the host's rules only if they have changed, since there may be many thousands.
func (h *hostRules) repair() {
	err := withNFT(func(host nft) error {
		generation, err := host.generation()
		if err != nil || generation == h.checked {
			return err
		}
		if err = errors.Join(h.ensureTable(host), h.ensurePassage(host)); err == nil {
			h.checked = generation
		}
		return err
	})
	err = errors.Join(err, withNFT(h.ensureForwarding))
	if err != nil && !h.failing {
		slog.Warn("the host's firewall may keep guests from the network", "error", err)
	}
	h.failing = err != nil
}

func (o owner) hostTable() *nftables.Table {
	return &nftables.Table{Name: o.table(), Family: nftables.TableFamilyIPv4}
}

func (h *hostRules) ensureTable(host nft) error {
	nat := hooked(h.owner.hostTable(), "leave", nftables.ChainTypeNAT, nftables.ChainHookPostrouting, *nftables.ChainPriorityNATSource)
	if found, err := host.commented(nat.Chain, h.owner.table()); err == nil && len(found) > 0 {
		return nil
	}
	replaceTable(host.Conn, nat.Table)
	host.addRules(host.AddChain(nat.Chain), commentData(h.owner.table()), then(&expr.Masq{}, device(expr.MetaKeyIIFNAME, h.owner.devices())))
	clamp := hooked(nat.Table, "clamp", nftables.ChainTypeFilter, nftables.ChainHookForward, *nftables.ChainPriorityMangle)
	host.addRules(host.AddChain(clamp.Chain), nil,
		clampSegments(device(expr.MetaKeyIIFNAME, h.owner.devices())), clampSegments(device(expr.MetaKeyOIFNAME, h.owner.devices())))
	return host.Flush()
}

// ensurePassage copes with chains whose policy is drop, which no other table can
// overrule. Two rules go at the end of each, so all of its own still come first.
// They use only what iptables can list.
func (h *hostRules) ensurePassage(host nft) error {
	chains, err := forwardChains(host)
	for _, chain := range chains {
		if chain.Policy == nil || *chain.Policy != nftables.ChainPolicyDrop {
			continue
		}
		found, failure := host.commented(chain, h.owner.table())
		if failure == nil && len(found) == 0 {
			host.addRules(chain, commentData(h.owner.table()),
				then(accept, device(expr.MetaKeyIIFNAME, h.owner.devices())),
				then(accept, device(expr.MetaKeyOIFNAME, h.owner.devices())))
			failure = host.Flush()
		}
		if failure != nil {
			err = errors.Join(err, fmt.Errorf("the chain %s of the table %s: %w", chain.Name, chain.Table.Name, failure))
		}
	}
	return err
}

func forwardChains(host nft) ([]*nftables.Chain, error) {
	chains, err := host.ListChains()
	return slices.DeleteFunc(chains, func(chain *nftables.Chain) bool {
		family := chain.Table.Family
		return (family != nftables.TableFamilyIPv4 && family != nftables.TableFamilyINet) ||
			chain.Hooknum == nil || *chain.Hooknum != *nftables.ChainHookForward
	}), err
}

// removeRules undoes what the owner did to the host's firewall and forwarding. It changes nothing if that was nothing.
func removeRules(owner owner) {
	err := withNFT(func(host nft) error {
		chains, err := forwardChains(host)
		for _, chain := range chains {
			handles, failure := host.commented(chain, owner.table())
			for _, handle := range handles {
				failure = errors.Join(failure, host.DelRule(&nftables.Rule{Table: chain.Table, Chain: chain, Handle: handle}))
			}
			err = errors.Join(err, failure)
		}
		if _, absent := host.ListTable(owner.table()); absent == nil {
			host.DelTable(owner.hostTable())
		}
		return errors.Join(err, host.Flush(), restoreForwarding(host))
	})
	if err != nil && !errors.Is(err, os.ErrPermission) {
		slog.Warn("removing forkd's rules from the host's firewall", "error", err)
	}
}
