package image

import (
	"bytes"
	"context"
	"crypto/sha256"
	"fmt"
	"io"
	"os"
	"path/filepath"

	"golang.org/x/sys/unix"

	"github.com/forkd/forkd/core/errdefs"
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
	defer agent.Close()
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

// packInitramfs writes the "newc" format. The cpio library cannot write device numbers.
func packInitramfs(agent []byte, modules []module) io.Reader {
	var archive []byte
	inode := 0
	add := func(name string, mode, major, minor int, data []byte) {
		const owner, group, links, modified, hostMajor, hostMinor, checksum = 0, 0, 1, 0, 0, 0, 0
		inode++
		archive = append(archive, "070701"...)
		for _, field := range []int{inode, mode, owner, group, links, modified, len(data), hostMajor, hostMinor, major, minor, len(name) + 1, checksum} {
			archive = fmt.Appendf(archive, "%08X", field)
		}
		for _, part := range [][]byte{[]byte(name + "\x00"), data} {
			archive = append(archive, part...)
			archive = append(archive, make([]byte, -len(archive)&3)...)
		}
	}
	add("dev", unix.S_IFDIR|0o755, 0, 0, nil)
	add("dev/console", unix.S_IFCHR|0o600, 5, 1, nil)
	add("dev/null", unix.S_IFCHR|0o666, 1, 3, nil)
	add("init", unix.S_IFREG|0o755, 0, 0, agent)
	add("modules", unix.S_IFDIR|0o755, 0, 0, nil)
	for i, m := range modules {
		add(fmt.Sprintf("modules/%03d-%s.ko", i, m.name), unix.S_IFREG|0o644, 0, 0, m.code)
	}
	add("TRAILER!!!", 0, 0, 0, nil)
	return bytes.NewReader(archive)
}

// FindAgent returns the configured path of forkd-agent, or by default the one beside this program.
func FindAgent(configured string) (string, error) {
	path := configured
	if path == "" {
		self, err := os.Executable()
		if err != nil {
			return "", err
		}
		path = filepath.Join(filepath.Dir(self), "forkd-agent")
	}
	if info, err := os.Stat(path); err != nil || !info.Mode().IsRegular() {
		return "", errdefs.Unsupported.Errorf("the guest agent %s is missing: keep forkd-agent beside forkd, or name it with the key \"agent\"", path)
	}
	return path, nil
}
