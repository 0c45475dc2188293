package netns

import (
	"encoding/binary"

	"github.com/google/nftables"
	"github.com/google/nftables/userdata"
	"github.com/mdlayher/netlink"
	"golang.org/x/sys/unix"
)

// nft is a lasting connection to nftables, with the few calls that the library lacks.
// It belongs to the network namespace in which it was opened. Its user does one thing at a time.
type nft struct {
	*nftables.Conn
	socket *netlink.Conn
}

func openNFT() (n nft, err error) {
	n.Conn, err = nftables.New(nftables.AsLasting(), nftables.WithSockOptions(func(socket *netlink.Conn) error {
		n.socket = socket
		// Room for the answers to a whole batch, whatever the host's default is.
		return socket.SetReadBuffer(1 << 20)
	}))
	return n, err
}

func (n nft) close() {
	if n.Conn != nil {
		_ = n.CloseLasting()
	}
}

func request(kind int, flags netlink.HeaderFlags, family nftables.TableFamily, attributes ...netlink.Attribute) (netlink.Message, error) {
	data, err := netlink.MarshalAttributes(attributes)
	return netlink.Message{
		Header: netlink.Header{Type: netlink.HeaderType(unix.NFNL_SUBSYS_NFTABLES<<8 | kind), Flags: netlink.Request | flags},
		Data:   append([]byte{byte(family), unix.NFNETLINK_V0, 0, 0}, data...),
	}, err
}

func nameAttribute(kind uint16, name string) netlink.Attribute {
	return netlink.Attribute{Type: kind, Data: []byte(name + "\x00")}
}

// addOwnedTable makes a table that lasts as long as the connection.
func (n nft) addOwnedTable(table *nftables.Table) error {
	const ownerFlag = 2
	create, err := request(unix.NFT_MSG_NEWTABLE, netlink.Acknowledge|netlink.Create|netlink.Excl, table.Family,
		nameAttribute(unix.NFTA_TABLE_NAME, table.Name),
		netlink.Attribute{Type: unix.NFTA_TABLE_FLAGS, Data: binary.BigEndian.AppendUint32(nil, ownerFlag)})
	if err != nil {
		return err
	}
	border := func(kind netlink.HeaderType) netlink.Message {
		return netlink.Message{Header: netlink.Header{Type: kind, Flags: netlink.Request}, Data: []byte{0, 0, 0, unix.NFNL_SUBSYS_NFTABLES}}
	}
	if _, err := n.socket.SendMessages([]netlink.Message{border(unix.NFNL_MSG_BATCH_BEGIN), create, border(unix.NFNL_MSG_BATCH_END)}); err != nil {
		return err
	}
	_, err = n.socket.Receive()
	return err
}

// commented returns the handles of a chain's rules that have a comment. Unlike
// GetRules it does not decode what the rules do, which can fail on other software's.
func (n nft) commented(chain *nftables.Chain, comment string) (handles []uint64, err error) {
	rules, err := n.query(unix.NFT_MSG_GETRULE, netlink.Dump, chain.Table.Family,
		nameAttribute(unix.NFTA_RULE_TABLE, chain.Table.Name), nameAttribute(unix.NFTA_RULE_CHAIN, chain.Name))
	for _, fields := range rules {
		if string(fields[unix.NFTA_RULE_USERDATA]) == string(commentData(comment)) {
			handles = append(handles, binary.BigEndian.Uint64(fields[unix.NFTA_RULE_HANDLE]))
		}
	}
	return handles, err
}

// generation changes whenever any rule in the namespace does.
func (n nft) generation() (string, error) {
	replies, err := n.query(unix.NFT_MSG_GETGEN, 0, nftables.TableFamilyUnspecified)
	if err != nil || len(replies) == 0 {
		return "", err
	}
	return string(replies[0][unix.NFTA_GEN_ID]), nil
}

// query returns the attributes of each reply, by their types.
func (n nft) query(kind int, flags netlink.HeaderFlags, family nftables.TableFamily, attributes ...netlink.Attribute) (replies []map[uint16][]byte, err error) {
	get, err := request(kind, flags, family, attributes...)
	if err != nil {
		return nil, err
	}
	messages, err := n.socket.Execute(get)
	for _, message := range messages {
		const header = 4
		replies = append(replies, attributesOf(message.Data[min(header, len(message.Data)):]))
	}
	return replies, err
}

// addRules queues rules at the end of a chain. The comment is nil, or from commentData.
func (n nft) addRules(chain *nftables.Chain, comment []byte, rules ...rule) {
	for _, statements := range rules {
		n.AddRule(&nftables.Rule{Table: chain.Table, Chain: chain, Exprs: statements, UserData: comment})
	}
}

func commentData(comment string) []byte {
	return userdata.AppendString(nil, userdata.TypeComment, comment)
}

// attributesOf returns those that the kernel has encoded, by their types.
func attributesOf(encoded []byte) map[uint16][]byte {
	fields := map[uint16][]byte{}
	decoded, _ := netlink.UnmarshalAttributes(encoded)
	for _, attribute := range decoded {
		fields[attribute.Type&^unix.NLA_F_NESTED] = attribute.Data
	}
	return fields
}
