package image

import (
	"encoding/binary"
	"maps"
	"slices"
)

// kmodIndex is a node of the trie in one of kmod's modules.*.bin files. Writing them here spares the host depmod.
type kmodIndex struct {
	children map[byte]*kmodIndex
	values   []string
}

func (n *kmodIndex) add(key, value string) {
	for _, next := range []byte(key) {
		if n.children == nil {
			n.children = map[byte]*kmodIndex{}
		}
		if n.children[next] == nil {
			n.children[next] = &kmodIndex{}
		}
		n = n.children[next]
	}
	n.values = append(n.values, value)
}

// encode returns the file: a magic number, a version and the root's place, and then the nodes.
func (n *kmodIndex) encode() []byte {
	file := []byte("\xb0\x07\xf4\x57\x00\x02\x00\x01root")
	root := n.appendTo(&file)
	binary.BigEndian.PutUint32(file[8:], root)
	return file
}

// appendTo returns the node's offset, with flags that say which parts it has.
func (n *kmodIndex) appendTo(file *[]byte) uint32 {
	const hasValues, hasChildren = 1 << 30, 1 << 29
	var node []byte
	var flags uint32
	if keys := slices.Sorted(maps.Keys(n.children)); len(keys) > 0 {
		first, last := keys[0], keys[len(keys)-1]
		node, flags = append(node, first, last), hasChildren
		for key := int(first); key <= int(last); key++ {
			var child uint32
			if n.children[byte(key)] != nil {
				child = n.children[byte(key)].appendTo(file)
			}
			node = binary.BigEndian.AppendUint32(node, child)
		}
	}
	if len(n.values) > 0 || flags == 0 {
		node, flags = binary.BigEndian.AppendUint32(node, uint32(len(n.values))), flags|hasValues
		for priority, value := range n.values {
			node = append(binary.BigEndian.AppendUint32(node, uint32(priority)), value+"\x00"...)
		}
	}
	*file = append(*file, node...)
	return uint32(len(*file)-len(node)) | flags
}
