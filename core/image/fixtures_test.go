package image

import (
	"archive/tar"
	"bytes"
	"compress/gzip"
	"debug/elf"
	"encoding/binary"
	"fmt"
	"io"
	"os"
	"os/exec"
	"path/filepath"
	"strings"
	"testing"

	"github.com/ProtonMail/go-crypto/openpgp/armor"
	"github.com/klauspost/compress/zstd"
	"github.com/pierrec/lz4/v4"
	"github.com/stretchr/testify/require"
	"github.com/ulikunitz/xz"

	"github.com/forkd/forkd/core/base/host"
)

func newStore(t *testing.T) *Store {
	t.Helper()
	store, err := Open(t.TempDir())
	require.NoError(t, err)
	return store
}

func writeTemp(t *testing.T, data []byte) string {
	t.Helper()
	path := filepath.Join(t.TempDir(), "file")
	require.NoError(t, os.WriteFile(path, data, 0o644))
	return path
}

func readFile(t *testing.T, path string) []byte {
	t.Helper()
	data, err := os.ReadFile(path)
	require.NoError(t, err)
	return data
}

func namesIn(t *testing.T, dir string) (names []string) {
	t.Helper()
	entries, err := os.ReadDir(dir)
	require.NoError(t, err)
	for _, entry := range entries {
		names = append(names, entry.Name())
	}
	return names
}

// override sets a package variable for one test.
func override[T any](t *testing.T, variable *T, value T) {
	old := *variable
	*variable = value
	t.Cleanup(func() { *variable = old })
}

// e2fs runs one of the e2fsprogs, which must succeed.
func e2fs(t *testing.T, tool string, args ...string) string {
	t.Helper()
	program, err := host.FindProgram("", tool)
	require.NoError(t, err)
	output, err := exec.Command(program, args...).CombinedOutput()
	require.NoError(t, err, "%s", output)
	return string(output)
}

func compress(t testing.TB, format string, data []byte) []byte {
	t.Helper()
	var packed bytes.Buffer
	var writer io.WriteCloser
	var err error
	switch format {
	case "gzip":
		writer = gzip.NewWriter(&packed)
	case "xz":
		writer, err = xz.NewWriter(&packed)
	case "zstd":
		writer, err = zstd.NewWriter(&packed)
	case "lz4":
		legacy := lz4.NewWriter(&packed)
		writer, err = legacy, legacy.Apply(lz4.LegacyOption(true))
	}
	require.NoError(t, err)
	_, err = writer.Write(data)
	require.NoError(t, err)
	require.NoError(t, writer.Close())
	return packed.Bytes()
}

var fakeELF = append([]byte(elf.ELFMAG), bytes.Repeat([]byte("kernel code "), 500)...)

// fakeBzImage wraps a compressed kernel as the kernel's own build does.
func fakeBzImage(packed []byte, unpackedSize int) []byte {
	order := binary.LittleEndian
	if !bytes.HasPrefix(packed, []byte(gzipMagic)) {
		packed = order.AppendUint32(packed, uint32(unpackedSize))
	}
	image := make([]byte, 3*512+100)
	image[0x1f1] = 2
	copy(image[0x202:], "HdrS\x0f\x02")
	order.PutUint32(image[0x248:], 100)
	order.PutUint32(image[0x24c:], uint32(len(packed)))
	return append(append(image, packed...), "decompressor"...)
}

// fakeModule is an ELF object that holds only a .modinfo section.
func fakeModule(t *testing.T, name, depends string) []byte {
	t.Helper()
	const headerSize, sectionSize, names = 64, 64, "\x00.modinfo\x00"
	info := fmt.Sprintf("name=%s\x00depends=%s\x00", name, depends)
	header := elf.Header64{Type: uint16(elf.ET_REL), Version: 1, Shoff: headerSize, Shentsize: sectionSize, Shnum: 3, Shstrndx: 1}
	copy(header.Ident[:], elf.ELFMAG+"\x02\x01\x01")
	const dataAt = headerSize + 3*sectionSize
	var object bytes.Buffer
	for _, part := range []any{header, []elf.Section64{
		{},
		{Type: uint32(elf.SHT_STRTAB), Off: dataAt, Size: uint64(len(names))},
		{Name: 1, Type: uint32(elf.SHT_PROGBITS), Off: dataAt + uint64(len(names)), Size: uint64(len(info))},
	}, []byte(names + info)} {
		require.NoError(t, binary.Write(&object, binary.LittleEndian, part))
	}
	return object.Bytes()
}

type tarEntry struct {
	tar.Header
	data []byte
}

func fileEntry(name string, data []byte) tarEntry {
	return tarEntry{tar.Header{Name: name, Mode: 0o644}, data}
}

func tarball(t *testing.T, entries ...tarEntry) []byte {
	t.Helper()
	var archive bytes.Buffer
	writer := tar.NewWriter(&archive)
	for _, entry := range entries {
		entry.Size = int64(len(entry.data))
		require.NoError(t, writer.WriteHeader(&entry.Header))
		_, err := writer.Write(entry.data)
		require.NoError(t, err)
	}
	require.NoError(t, writer.Close())
	return archive.Bytes()
}

// kernelTree is what unpacking a small kernel package gives.
func kernelTree(t *testing.T) []byte {
	const modules = "./lib/modules/6.12.0-test/"
	return tarball(t,
		fileEntry("./boot/vmlinuz-6.12.0-test", fakeBzImage(compress(t, "zstd", fakeELF), len(fakeELF))),
		fileEntry("./usr/bin/kmod", []byte("not wanted")),
		fileEntry(modules+"kernel/net/net-card.ko.xz", compress(t, "xz", fakeModule(t, "net_card", "fail-over,ring,ext4"))),
		fileEntry(modules+"kernel/net/fail_over.ko.zst", compress(t, "zstd", fakeModule(t, "fail_over", "ring"))),
		fileEntry(modules+"kernel/orphan.ko", fakeModule(t, "orphan", "lost")),
		fileEntry("./usr/"+modules+"kernel/ring.ko", fakeModule(t, "ring", "")),
		fileEntry(modules+"modules.builtin", []byte("kernel/fs/ext4/ext4.ko\n")),
	)
}

// fakeHost hides the host's tools and settings, and returns the only directory on PATH.
func fakeHost(t *testing.T, tools ...string) string {
	t.Helper()
	bin := t.TempDir()
	t.Setenv("PATH", bin)
	override(t, &host.UsualDirs, nil)
	key, err := armor.Decode(strings.NewReader(releaseKey))
	require.NoError(t, err)
	keyring, err := io.ReadAll(key.Body)
	require.NoError(t, err)
	override(t, &debianKeyring, writeTemp(t, keyring))
	override(t, &subIDFiles, []string{writeTemp(t, fmt.Appendf(nil, "%d:100000:65536\n4242:200000:65536\n", os.Geteuid()))})
	for _, tool := range tools {
		writeScript(t, filepath.Join(bin, tool), "")
	}
	return bin
}

func writeScript(t *testing.T, path, body string) {
	t.Helper()
	require.NoError(t, os.WriteFile(path, []byte("#!/bin/sh\nPATH=/usr/bin:/bin\n"+body+"\n"), 0o755))
}

// fakeMmdebstrap installs a stand-in that runs script, and returns the file to
// which each run adds its arguments, ending with "bookworm - [sources]".
func fakeMmdebstrap(t *testing.T, script string) (calls string) {
	t.Helper()
	bin := fakeHost(t, "newuidmap", "newgidmap")
	calls = filepath.Join(bin, "calls")
	writeScript(t, filepath.Join(bin, "mmdebstrap"),
		fmt.Sprintf("[ \"$1\" = --unshare-helper ] && exit 0\necho \"$*\" >>'%s'\n%s", calls, script))
	return calls
}

// emit is a script that prints data.
func emit(t *testing.T, data []byte) string { return fmt.Sprintf("cat '%s'", writeTemp(t, data)) }

func storeWithKernel(t *testing.T) (*Store, Kernel) {
	t.Helper()
	store := newStore(t)
	fakeMmdebstrap(t, emit(t, kernelTree(t)))
	kernel, err := store.EnsureKernel(t.Context(), Options{})
	require.NoError(t, err)
	return store, kernel
}
