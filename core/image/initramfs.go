package image

import (
	"bytes"
	"context"
	"crypto/sha256"
	"fmt"
	"io"

	"golang.org/x/sys/unix"
)

// GuestModules are the drivers of the devices that every guest has, and the
// file system of its root.
var GuestModules = []string{"virtio_mmio", "virtio_blk", "virtio_net", "virtio-rng", "vmw_vsock_virtio_transport", "overlay"}

// initramfsLayout must change whenever the same inputs should give another archive.
const initramfsLayout = "1"

// Initramfs returns an uncompressed cpio archive with the agent as /init, and
// the named modules of k with their dependencies as /modules/NNN-name.ko, to be
// loaded in name order. The same inputs give the same digest, and are packed once.
func (s *Store) Initramfs(ctx context.Context, k Kernel, agentPath string, modules []string) (Digest, error) {
	agent, err := openRegular(agentPath)
	if err != nil {
		return "", fmt.Errorf("the guest agent: %w", err)
	}
	defer release(agent)
	program, err := io.ReadAll(agent)
	if err != nil {
		return "", err
	}
	sum := sha256.Sum256(program)
	inputs := []string{initramfsLayout, string(k.Modules), string(digestOf(sum[:]))}
	for _, name := range modules {
		inputs = append(inputs, moduleName(name))
	}
	name := recordName("initramfs", inputs...)
	if digest := s.readRecord(name).Initramfs; digest != "" {
		return digest, nil
	}

	ordered, err := s.loadOrder(ctx, k, modules)
	if err != nil {
		return "", err
	}
	digest, err := s.put(ctx, packInitramfs(program, ordered))
	if err != nil {
		return "", err
	}
	return digest, s.writeRecord(name, record{Initramfs: digest})
}

func packInitramfs(agent []byte, modules []module) io.Reader {
	var archive cpioArchive
	archive.add(cpioEntry{name: "dev", mode: unix.S_IFDIR | 0o755})
	archive.add(cpioEntry{name: "dev/console", mode: unix.S_IFCHR | 0o600, major: 5, minor: 1})
	archive.add(cpioEntry{name: "dev/null", mode: unix.S_IFCHR | 0o666, major: 1, minor: 3})
	archive.add(cpioEntry{name: "init", mode: unix.S_IFREG | 0o755, data: agent})
	archive.add(cpioEntry{name: "modules", mode: unix.S_IFDIR | 0o755})
	for i, m := range modules {
		archive.add(cpioEntry{name: fmt.Sprintf("modules/%03d-%s.ko", i, m.name), mode: unix.S_IFREG | 0o644, data: m.code})
	}
	archive.add(cpioEntry{name: "TRAILER!!!"})
	return &archive
}

type cpioEntry struct {
	name               string
	mode, major, minor int
	data               []byte
}

// cpioArchive writes the "newc" format. The cpio library cannot write device numbers.
type cpioArchive struct {
	bytes.Buffer
	entries int
}

func (a *cpioArchive) add(e cpioEntry) {
	const owner, group, links, modified, hostMajor, hostMinor, checksum = 0, 0, 1, 0, 0, 0, 0
	a.entries++
	a.WriteString("070701")
	for _, field := range []int{
		a.entries, e.mode, owner, group, links, modified, len(e.data),
		hostMajor, hostMinor, e.major, e.minor, len(e.name) + 1, checksum,
	} {
		a.Write(fmt.Appendf(nil, "%08X", field))
	}
	for _, part := range [][]byte{[]byte(e.name + "\x00"), e.data} {
		a.Write(part)
		a.Write(make([]byte, -a.Len()&3))
	}
}
