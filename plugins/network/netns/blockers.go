package netns

import (
	"bytes"
	"fmt"
	"slices"
	"strings"

	"github.com/google/nftables"
	"github.com/mdlayher/netlink"
	"golang.org/x/sys/unix"

	"github.com/forkd/forkd/core/base/fsutil"
)

// blockingFirewall says which firewall rejects what guests send and how to open it, or is empty.
// forkd adds no rule ahead of such a firewall's own, and firewalld lets nobody change its table.
func blockingFirewall() (advice string) {
	_ = withNFT(func(host nft) error {
		chains, err := forwardChains(host)
		for _, chain := range chains {
			if !host.endsInRefusal(chain) {
				continue
			} else if chain.Table.Name == "firewalld" {
				advice = "firewalld rejects what guests send: run `sudo firewall-cmd --permanent --zone=trusted --add-interface=forkd+ && sudo firewall-cmd --reload`"
			} else {
				advice = fmt.Sprintf("the host's firewall rejects what guests send: run `sudo nft insert rule %s %q %q iifname 'forkd*' accept`, and the same with oifname",
					map[nftables.TableFamily]string{nftables.TableFamilyIPv4: "ip", nftables.TableFamilyINet: "inet"}[chain.Table.Family], chain.Table.Name, chain.Name)
			}
		}
		return err
	})
	return advice
}

// endsInRefusal reports whether a chain has a rule that refuses every packet, in a table whose owner has given no thought to forkd's devices.
func (n nft) endsInRefusal(chain *nftables.Chain) (refuses bool) {
	if strings.HasPrefix(chain.Table.Name, devicePrefix) {
		return false
	}
	rules, _ := n.query(unix.NFT_MSG_GETRULE, netlink.Dump, chain.Table.Family, nameAttribute(unix.NFTA_RULE_TABLE, chain.Table.Name))
	for _, fields := range rules {
		statements, isOwn := fields[unix.NFTA_RULE_EXPRESSIONS], bytes.Contains(fields[unix.NFTA_RULE_USERDATA], []byte(devicePrefix))
		if !isOwn && bytes.Contains(statements, []byte(devicePrefix)) {
			return false
		}
		refuses = refuses || (string(fields[unix.NFTA_RULE_CHAIN]) == chain.Name+"\x00" && refusesAll(statements))
	}
	return refuses
}

func refusesAll(encoded []byte) bool {
	statements, _ := netlink.UnmarshalAttributes(encoded)
	for _, statement := range statements {
		fields := attributesOf(statement.Data)
		data := attributesOf(fields[unix.NFTA_EXPR_DATA])
		switch unix.ByteSliceToString(fields[unix.NFTA_EXPR_NAME]) {
		case "counter", "log":
		case "reject":
			return true
		case "target": // one of iptables'
			return unix.ByteSliceToString(data[unix.NFTA_TARGET_NAME]) == "REJECT"
		case "immediate":
			verdict := attributesOf(attributesOf(data[unix.NFTA_IMMEDIATE_DATA])[unix.NFTA_DATA_VERDICT])
			return bytes.Equal(verdict[unix.NFTA_VERDICT_CODE], native(uint32(drop.Kind)))
		default:
			return false
		}
	}
	return false
}

func legacyFirewallWarning() string {
	if !slices.Contains(strings.Fields(fsutil.Text("/proc/thread-self/net/ip_tables_names")), "filter") {
		return ""
	}
	return "the host uses iptables-legacy, whose rules forkd cannot see. If its FORWARD policy is DROP, " +
		"run `iptables-legacy -A FORWARD -i forkd+ -j ACCEPT` and the same with -o, or set network to user"
}
