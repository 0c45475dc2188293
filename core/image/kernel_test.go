package image

import (
	"bytes"
	"encoding/base64"
	"errors"
	"io"
	"os"
	"testing"

	"github.com/cavaliergopher/cpio"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/forkd/forkd/core/errdefs"
)

func TestImportKernelGivesTheELF(t *testing.T) {
	files := map[string][]byte{"elf": fakeELF}
	for _, format := range []string{"gzip", "xz", "zstd", "lz4"} {
		files[format] = fakeBzImage(compress(t, format, fakeELF), len(fakeELF))
	}
	for name, file := range files {
		t.Run(name, func(t *testing.T) {
			store := newStore(t)
			digest, err := store.ImportKernel(t.Context(), writeTemp(t, file))
			require.NoError(t, err)
			assert.Equal(t, fakeELF, readFile(t, store.Path(digest)))
		})
	}
}

func TestXZKernelWithBranchFilter(t *testing.T) {
	want := append([]byte("\x7fELF"), bytes.Repeat([]byte{0xe8, 0x10, 0, 0, 0}, 40)...)
	// want, packed as by xz --check=crc32 --x86 --lzma2=dict=1MiB.
	packed, err := base64.StdEncoding.DecodeString("/Td6WFoAAAFpIt42AgEEACEBEACLIW9J4ADLAFRdAD+RRYRwahXheO9J/hpsU/ElWu/qda1ClHT/VYO+xrowMBsVLcL+" +
		"GABb6uzHHnAtLHPC7neDKI/0sIwmfzMjCD80YGUDBB7XkrbOexp5brES46iwAADzFtEFAAFszAEAAABDeTooPjANiwIAAAAAAVla")
	require.NoError(t, err)
	got, err := extractELF(fakeBzImage(packed, len(want)))
	require.NoError(t, err)
	assert.Equal(t, want, got)
}

func TestImportKernelNamesWhatIsWrong(t *testing.T) {
	packed := func() []byte { return compress(t, "zstd", fakeELF) }
	good := fakeBzImage(packed(), len(fakeELF))
	for cause, file := range map[string][]byte{
		"neither an ELF file nor a bzImage": []byte("text"),
		"cut short":                         good[:len(good)-20],
		"more than 512 MiB":                 fakeBzImage(packed(), 1<<30),
		"larger than 10 bytes":              fakeBzImage(packed(), 10),
		"that it declares":                  fakeBzImage(packed(), len(fakeELF)+1),
		"unexpected EOF":                    fakeBzImage(packed()[:20], len(fakeELF)),
		"not compressed with":               fakeBzImage([]byte("BZh91AY&SY"), 10),
		"payload is not an ELF":             fakeBzImage(compress(t, "zstd", []byte("text")), 4),
	} {
		store, path := newStore(t), writeTemp(t, file)
		_, err := store.ImportKernel(t.Context(), path)
		assert.ErrorIs(t, err, errdefs.Invalid, cause)
		assert.ErrorContains(t, err, cause)
		assert.ErrorContains(t, err, path)
		assert.Empty(t, namesIn(t, store.blobs))
	}
}

func TestInitramfsHoldsTheAgentAndModulesInLoadOrder(t *testing.T) {
	store, kernel := storeWithKernel(t)
	digest, err := store.Initramfs(t.Context(), kernel, writeTemp(t, []byte("agent")), []string{"net_card", "ext4", "fail-over"})
	require.NoError(t, err)
	archive := readFile(t, store.Path(digest))

	var names []string
	contents, modes := map[string][]byte{}, map[string]cpio.FileMode{}
	for reader := cpio.NewReader(bytes.NewReader(archive)); ; {
		header, err := reader.Next()
		if errors.Is(err, io.EOF) {
			break
		}
		require.NoError(t, err)
		names, modes[header.Name] = append(names, header.Name), header.Mode
		contents[header.Name], err = io.ReadAll(reader)
		require.NoError(t, err)
	}
	assert.Equal(t, []string{
		"dev", "dev/console", "dev/null", "init", "modules",
		"modules/000-ring.ko", "modules/001-fail_over.ko", "modules/002-net_card.ko",
	}, names)
	assert.Equal(t, "agent", string(contents["init"]))
	assert.EqualValues(t, cpio.TypeReg|0o755, modes["init"])
	assert.Equal(t, fakeModule(t, "fail_over", "ring"), contents["modules/001-fail_over.ko"])
	assert.EqualValues(t, cpio.TypeChar|0o600, modes["dev/console"])
	// The header ends with major, minor, name length and checksum.
	assert.Contains(t, string(archive), "00000005"+"00000001"+"0000000C"+"00000000"+"dev/console")
}

func TestInitramfsDependsOnItsInputsAlone(t *testing.T) {
	build := func(store *Store, kernel Kernel, agent string, modules ...string) Digest {
		digest, err := store.Initramfs(t.Context(), kernel, writeTemp(t, []byte(agent)), modules)
		require.NoError(t, err)
		return digest
	}
	store, kernel := storeWithKernel(t)
	first := build(store, kernel, "agent", "net-card")
	assert.NotEqual(t, first, build(store, kernel, "agent 2", "net-card"))
	assert.NotEqual(t, first, build(store, kernel, "agent", "ring"))
	otherStore, otherKernel := storeWithKernel(t)
	assert.Equal(t, first, build(otherStore, otherKernel, "agent", "net-card"))

	require.NoError(t, os.Remove(store.Path(first)))
	assert.FileExists(t, store.Path(build(store, kernel, "agent", "net-card")), "a lost archive is packed again")
	require.NoError(t, os.Remove(store.Path(kernel.Modules)))
	assert.Equal(t, first, build(store, kernel, "agent", "net_card"), "a remembered archive needs no modules")
}

func TestInitramfsNamesWhatIsMissing(t *testing.T) {
	store, kernel := storeWithKernel(t)
	agent := writeTemp(t, []byte("agent"))
	_, err := store.Initramfs(t.Context(), kernel, agent, []string{"floppy"})
	assert.EqualError(t, err, `kernel 6.12.0-test has no module "floppy"`)
	_, err = store.Initramfs(t.Context(), kernel, agent, []string{"orphan"})
	assert.EqualError(t, err, `kernel 6.12.0-test has no module "lost", which orphan needs`)
	_, err = store.Initramfs(t.Context(), kernel, agent+"-gone", nil)
	assert.ErrorContains(t, err, agent+"-gone")
}
