package pack

import (
	"archive/tar"
	"bytes"
	"encoding/binary"
	"fmt"
	"math"
	"math/rand/v2"
	"slices"
	"testing"

	"github.com/klauspost/compress/zstd"
	"github.com/stretchr/testify/require"

	"github.com/forkd/forkd/core/errdefs"
	"github.com/forkd/forkd/core/image"
	"github.com/forkd/forkd/core/layer"
)

type edit struct {
	words  string
	change func(*draft)
}

func requireEditsRefused(t *testing.T, class errdefs.Class, edits map[string]edit) {
	t.Helper()
	pack := packed(t, sample(t))
	for name, e := range edits {
		t.Run(name, func(t *testing.T) {
			d := takeApart(t, pack)
			e.change(d)
			requireRefused(t, d.pack(t), class, e.words)
		})
	}
}

func editBaseMemory(change func(*partEntry)) func(*draft) {
	return func(d *draft) { d.editPart(0, layer.Memory, change) }
}

func TestForeignFilesAreNamed(t *testing.T) {
	toml, memory := []byte("forkd_pack_version = 1\n"), plainFile("tag/memory.bin", noise(1, 5000))
	dir := member{Header: tar.Header{Name: "./", Typeflag: tar.TypeDir}}
	const upstream = "made by the Rust forkd and holds its guest agent"
	for name, c := range map[string]struct {
		file  []byte
		words string
	}{
		"empty":            {nil, "not compressed with zstd"},
		"plain tar":        {tarOf(t, memory), "not compressed with zstd"},
		"short text":       {compress(t, []byte("hello")), "does not hold a tar archive"},
		"long text":        {compress(t, bytes.Repeat([]byte("hello"), 1000)), "does not hold a tar archive"},
		"empty tar":        {compress(t, tarOf(t)), "first entry is not " + headerName},
		"other tar":        {compress(t, tarOf(t, memory, plainFile("src/manifest.toml", toml))), "first entry is not " + headerName},
		"header second":    {compress(t, tarOf(t, memory, plainFile(headerName, nil))), "first entry is not " + headerName},
		"header not JSON":  {compress(t, tarOf(t, plainFile(headerName, toml))), "header is invalid"},
		"header mistyped":  {compress(t, tarOf(t, plainFile(headerName, []byte(`{"format":1,"layers":7}`)))), "header is invalid"},
		"upstream":         {compress(t, tarOf(t, plainFile("manifest.toml", toml), memory), zstd.WithEncoderCRC(false)), upstream},
		"upstream, by tar": {compress(t, tarOf(t, dir, memory, plainFile("./manifest.toml", toml))), upstream},
	} {
		t.Run(name, func(t *testing.T) { requireRefused(t, c.file, errdefs.Invalid, c.words) })
	}
}

func TestANewerFormatIsRefusedWhateverItsFields(t *testing.T) {
	newer := fmt.Appendf(nil, `{"format":%d,"layers":"changed"}`, Format+1)
	requireRefused(t, compress(t, tarOf(t, plainFile(headerName, newer))), errdefs.Unsupported, "upgrade forkd")
}

func TestBadHeadersAreRefused(t *testing.T) {
	const misfit = "sizes of layer-0/memory do not fit"
	requireEditsRefused(t, errdefs.Invalid, map[string]edit{
		"no format":         {"no format 0", func(d *draft) { d.Format = 0 }},
		"no layers":         {"no layers", func(d *draft) { d.Layers = nil }},
		"no disk":           {"just a memory and a disk", func(d *draft) { delete(d.Layers[1], layer.Disk) }},
		"a third part":      {"just a memory and a disk", func(d *draft) { d.Layers[1]["../x"] = d.Layers[1][layer.Disk] }},
		"negative size":     {"negative size", func(d *draft) { d.Manifest.Size = -1 }},
		"negative space":    {"negative size", func(d *draft) { d.State.Space = -1 }},
		"a path for a hash": {"no valid SHA-256", func(d *draft) { d.Blobs[0].SHA256 = "../../token" }},
		"a blob twice":      {"is repeated", func(d *draft) { d.Blobs[1] = d.Blobs[0] }},
		"sizes disagree":    {"different memory sizes", editBaseMemory(func(p *partEntry) { p.FullSize++ })},
		"no full size":      {misfit, editBaseMemory(func(p *partEntry) { p.FullSize = 0 })},
		"overfull":          {misfit, editBaseMemory(func(p *partEntry) { p.Size += memorySize })},
		"negative extents":  {misfit, editBaseMemory(func(p *partEntry) { p.Extents = math.MinInt64 })},
		"empty extents":     {misfit, editBaseMemory(func(p *partEntry) { p.Extents = p.Size / extentPrefixSize })},
	})
}

func TestLimitsAreNamed(t *testing.T) {
	requireEditsRefused(t, errdefs.TooLarge, map[string]edit{
		"manifest":  {"bytes of manifest", func(d *draft) { d.Manifest.Size = maxManifest + 1 }},
		"layers":    {"2048 layers", func(d *draft) { d.Layers = slices.Repeat(d.Layers[:1], maxLayers+1) }},
		"blobs":     {"64 blobs", func(d *draft) { d.Blobs = slices.Repeat(d.Blobs[:1], maxBlobs+1) }},
		"header":    {"bytes of header", func(d *draft) { d.State.SHA256 = string(make([]byte, maxHeader/4)) }},
		"size":      {"bytes a file", func(d *draft) { d.Blobs[0].Size = math.MaxInt64 }},
		"space":     {"bytes a file", func(d *draft) { d.State.Space = math.MaxInt64 }},
		"full size": {"bytes a file", editBaseMemory(func(p *partEntry) { p.FullSize = math.MaxInt64 })},
		"extents, in all": {"4194304 extents", editBaseMemory(func(p *partEntry) {
			p.Extents, p.Size, p.FullSize = maxExtents, maxExtents*(extentPrefixSize+1), maxExtents
		})},
	})
	// A frame's header that asks for a window of 1 GiB, and one empty block.
	requireRefused(t, slices.Concat(zstdMagic, []byte{0, 20 << 3, 1, 0, 0}), errdefs.TooLarge, "zstd window")
}

func TestEntriesMustBeAsDeclared(t *testing.T) {
	state := func(h tar.Header) func(*draft) { return func(d *draft) { d.members[stateAt] = member{Header: h} } }
	add := func(m member) func(*draft) { return func(d *draft) { d.members = append(d.members, m) } }
	alter := func(at int) func(*draft) { return func(d *draft) { d.members[at].data[20] ^= 1 } }
	requireEditsRefused(t, errdefs.Invalid, map[string]edit{
		"symbolic link": {"is a link", state(tar.Header{Name: stateName, Typeflag: tar.TypeSymlink, Linkname: "../other"})},
		"hard link":     {"is a link", state(tar.Header{Name: stateName, Typeflag: tar.TypeLink, Linkname: manifestName})},
		"directory":     {"not a plain file", state(tar.Header{Name: stateName, Typeflag: tar.TypeDir})},
		"device":        {"not a plain file", state(tar.Header{Name: stateName, Typeflag: tar.TypeChar})},
		"extended":      {"not a plain file", state(tar.Header{Name: stateName, PAXRecords: map[string]string{"comment": "x"}})},
		"parent":        {"escapes", state(tar.Header{Name: "layer-0/../../vmstate"})},
		"absolute":      {"escapes", add(plainFile(t.TempDir()+"/file", nil))},
		"undeclared":    {`"extra" is undeclared`, add(plainFile("extra", nil))},
		"header again":  {"is repeated", add(plainFile(headerName, nil))},
		"repeated":      {"is repeated", func(d *draft) { d.members = slices.Insert(d.members, stateAt, d.members[stateAt]) }},
		"missing":       {"vmstate is missing", func(d *draft) { d.members = slices.Delete(d.members, stateAt, stateAt+1) }},
		"last missing":  {"truncated: blobs/", func(d *draft) { d.members = d.members[:len(d.members)-1] }},
		"out of order":  {"out of order", func(d *draft) { slices.Reverse(d.members[stateAt:]) }},
		"longer":        {"has 300 bytes, and its header declares 299", func(d *draft) { d.State.Size-- }},
		"shorter":       {"has 300 bytes, and its header declares 301", func(d *draft) { d.State.Size++ }},
		"more space":    {"takes more space", editBaseMemory(func(p *partEntry) { p.Space -= pageSize })},

		"altered manifest": {"manifest.json does not match", alter(manifestAt)},
		"altered state":    {"vmstate does not match", alter(stateAt)},
		"altered layer":    {"layer-0/memory does not match", alter(baseMemoryAt)},
		"altered blob":     {"does not match its SHA-256", func(d *draft) { alter(len(d.members) - 1)(d) }},
		"manifest not JSON": {"manifest is not JSON", func(d *draft) {
			d.members[manifestAt].data, d.Manifest = []byte("{"), entry{Size: 1, SHA256: hashOf([]byte("{"))}
		}},
	})
}

func TestABlobAtHandIsStillVerified(t *testing.T) {
	d := takeApart(t, packed(t, sample(t)))
	d.members[len(d.members)-1].data[0] ^= 1
	_, err := open(t, bytes.NewReader(d.pack(t))).Extract(t.Context(), t.TempDir(), func(image.Digest) bool { return true })
	require.ErrorContains(t, err, "does not match its SHA-256")
}

func TestBadExtentsAreRefusedDespiteTheirHash(t *testing.T) {
	// Each extent is followed by ten bytes, whatever it says.
	list := func(pairs ...int64) func(*draft) {
		return func(d *draft) {
			var data []byte
			for _, extent := range extents(pairs...) {
				data, _ = binary.Append(data, binary.LittleEndian, extent)
				data = append(data, "0123456789"...)
			}
			d.members[baseMemoryAt].data = data
			d.editPart(0, layer.Memory, func(p *partEntry) {
				p.Size, p.SHA256, p.Extents = int64(len(data)), hashOf(data), int64(len(pairs)/2)
			})
		}
	}
	const bad = "layer-0/memory has a bad extent"
	requireEditsRefused(t, errdefs.Invalid, map[string]edit{
		"negative offset": {bad, list(-1, 10)},
		"negative length": {bad, list(0, -10)},
		"empty":           {bad, list(0, 0)},
		"unsorted":        {bad, list(100, 10, 0, 10)},
		"overlapping":     {bad, list(0, 10, 9, 10)},
		"past the end":    {bad, list(memorySize-9, 10)},
		"overflowing":     {bad, list(math.MaxInt64, 10)},
		"past the entry":  {bad, list(0, 11)},
		"short":           {"in no extent", list(0, 9)},
	})
}

func TestTrailingDataIsRefused(t *testing.T) {
	pack := packed(t, sample(t))
	for name, longer := range map[string][]byte{
		"a byte":           slices.Concat(pack, []byte{0}),
		"another pack":     slices.Concat(pack, pack),
		"skippable frame":  slices.Concat(pack, []byte{0x50, 0x2a, 0x4d, 0x18, 0, 0, 0, 0}),
		"within the frame": compress(t, append(takeApart(t, pack).tar(t), 0)),
	} {
		t.Run(name, func(t *testing.T) { requireRefused(t, longer, errdefs.Invalid, "trailing data") })
	}
}

// offsets covers both ends closely, where the framing is, and the rest at random.
func offsets(size int) []int {
	var list []int
	for i := 1; i <= 12; i++ {
		list = append(list, i, size-i)
	}
	random := rand.New(rand.NewPCG(1, 2))
	for range 50 {
		list = append(list, 1+random.IntN(size-1))
	}
	return list
}

func TestACutAnywhereIsCalledTruncation(t *testing.T) {
	pack := packed(t, sample(t))
	for _, at := range offsets(len(pack)) {
		requireRefused(t, pack[:at], errdefs.Invalid, "truncated")
	}
	archive := takeApart(t, pack).tar(t)
	for _, at := range []int{tarBlock, tarBlock + 10, len(archive) / 2, len(archive) - 2*tarBlock, len(archive) - tarBlock, len(archive) - 1} {
		requireRefused(t, compress(t, archive[:at]), errdefs.Invalid, "truncated")
	}
}

func TestAFlippedBitNeverChangesTheContents(t *testing.T) {
	want := sample(t)
	pack := packed(t, want)
	for i, at := range offsets(len(pack)) {
		flipped := slices.Clone(pack)
		flipped[at] ^= 1 << (i % 8)
		got, err := unpack(t, bytes.NewReader(flipped))
		if err == nil {
			// A few bits of zstd, such as those of the window's size, do not affect what it decodes.
			require.Less(t, at, len(pack)-checksumSize)
			requireSame(t, want, got)
			continue
		}
		require.Contains(t, []errdefs.Class{errdefs.Invalid, errdefs.TooLarge}, errdefs.ClassOf(err), "at %d: %v", at, err)
	}
}

func TestTheChecksumCoversTheHeader(t *testing.T) {
	d := takeApart(t, packed(t, sample(t)))
	original := d.pack(t)
	for i := range d.Layers {
		d.editPart(i, layer.Memory, func(p *partEntry) { p.FullSize++ })
	}
	altered := d.pack(t)
	copy(altered[len(altered)-checksumSize:], original[len(original)-checksumSize:])
	requireRefused(t, altered, errdefs.Invalid, "damaged or was altered")
}
