// Package netns is the network backend for root. Each guest gets a slot: a
// network namespace with a tap. NAT and a veth pair to the host are added at the guest's first packet.
//
// The kernel hands the first packet of each flow to the helper for a verdict, and
// carries the rest alone. Only the helper and the VMM hold a slot's namespace, so
// the kernel reclaims it, with its devices and routes, when both have gone.
package netns

import (
	"cmp"
	"errors"
	"fmt"
	"os"
	"path/filepath"

	"github.com/forkd/forkd/core/base/fsutil"
	"github.com/forkd/forkd/core/base/host"
	"github.com/forkd/forkd/core/errdefs"
	"github.com/forkd/forkd/core/plugin"
	"github.com/forkd/forkd/core/plugin/network"
	"github.com/forkd/forkd/plugins/network/internal/firewall"
)

type driver struct {
	outside *firewall.Host
	// owner tells this data directory's table and devices from those of other daemons.
	owner owner
	// addresses is the setting "range".
	addresses string

	hostRules *hostRules
	stock     *stock
	// records are the directories of stocked slots, by their tokens.
	records *fsutil.Spares[string]
}

// New returns the backend, for ServeDetached. The setting "range" is the CIDR from which slots take their addresses.
func New(env plugin.Env) network.NetworkServer {
	return firewall.NewServer(env, func(outside *firewall.Host) firewall.Driver {
		return &driver{outside: outside, owner: ownerOf(env.StateDir), addresses: env.Settings["range"], records: fsutil.NewSpares[string](env.StateDir, os.RemoveAll)}
	})
}

// Probe builds a whole slot, with a scratch namespace in the place of the host's.
func (d *driver) Probe() (*network.Info, error) {
	if os.Geteuid() != 0 {
		return nil, errdefs.Unsupported.Errorf("it needs root")
	}
	if _, err := chooseRange(d.addresses); err != nil {
		return nil, err
	}
	scratch, err := host.NewNetworkNamespace()
	if err != nil {
		return nil, errdefs.Unsupported.Errorf("%w: it needs CAP_SYS_ADMIN and CAP_NET_ADMIN", err)
	}
	defer scratch.Close()
	if err := host.InNetworkNamespace(scratch, d.rehearse); err != nil {
		return nil, errdefs.Unsupported.Errorf("%w: it needs Linux 5.12 or later with /dev/net/tun, veth, nftables with NAT, and nfnetlink_queue", err)
	}
	blocker := blockingFirewall()
	return &network.Info{LinkKind: network.LinkKind_LINK_KIND_TAP, Warning: cmp.Or(blocker, legacyFirewallWarning()), Blocked: blocker != ""}, nil
}

func (d *driver) rehearse() error {
	uplinks, err := openUplinks(d.owner, d.addresses)
	if err != nil {
		return err
	}
	defer uplinks.close()
	trial, err := newSlot(d.outside, uplinks)
	if err != nil {
		return err
	}
	defer func() { go trial.destroy() }()
	return trial.connect()
}

func (d *driver) Start() error {
	if err := d.records.Sweep(); err != nil {
		return err
	}
	uplinks, err := openUplinks(d.owner, d.addresses)
	if err != nil {
		return err
	}
	if d.hostRules, err = startHostRules(d.owner); err != nil {
		uplinks.close()
		return fmt.Errorf("setting up NAT on the host: %w", err)
	}
	d.stock = newStock(d.outside, uplinks, stockLinger)
	return nil
}

func (d *driver) Prepare(dir string) (firewall.Link, error) {
	taken, err := d.stock.take()
	if err != nil {
		return nil, fmt.Errorf("making a network slot: %w", err)
	}
	made := link{taken, d, dir, taken.firewall}
	if d.records.Take(taken.Token, dir) {
		return made, nil
	}
	if err := errors.Join(os.MkdirAll(dir, 0o700), fsutil.ReplaceJSON(filepath.Join(dir, recordName), taken.record)); err != nil {
		d.stock.giveBack(taken)
		return nil, err
	}
	return made, nil
}

func (d *driver) Adopt(dir string) (firewall.Link, error) {
	adopted, err := adoptSlot(d.outside, d.stock.uplinks, dir)
	if errors.Is(err, os.ErrNotExist) {
		return nil, errdefs.NotFound.Errorf("its network slot is gone: %w", err)
	} else if err != nil {
		return nil, fmt.Errorf("taking over its network slot: %w", err)
	}
	d.stock.out.Add(1)
	return link{adopted, d, dir, adopted.firewall}, nil
}

func (d *driver) Stop() {
	d.records.Close()
	if d.stock != nil {
		d.stock.close()
		d.hostRules.stop()
	}
	if os.Geteuid() == 0 {
		removeRules(d.owner)
	}
}

// link is a slot while it has a guest.
type link struct {
	*slot
	driver *driver
	dir    string
	// own stays this guest's when the slot has gone on to the next.
	own *firewall.Firewall
}

func (l link) Firewall() *firewall.Firewall { return l.own }

func (l link) Describe() *network.Link {
	return &network.Link{
		Kind: network.LinkKind_LINK_KIND_TAP, Tap: tapName,
		Namespace: fmt.Sprintf("/proc/%d/fd/%d", os.Getpid(), l.namespace.Fd()),
	}
}

func (l link) Abandon() {
	l.driver.stock.out.Add(-1)
	l.destroy()
}

func (l link) Release() {
	l.Firewall().Close()
	_ = l.driver.records.Keep(l.Token, l.dir) // the server reports one that cannot be removed
	l.driver.stock.giveBack(l.slot)
}
