package freepages

import (
	"bytes"
	"encoding/binary"
	"fmt"
	"math/rand/v2"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/forkd/forkd/core/layer"
)

// The places of a small kernel's records. Its page tables map virtual address 0 to physical address 0, in one page of 1 GiB.
const (
	noteAt, topAt, nextAt, sectionsAt, recordsAt = 0x1000, 0x2000, 0x3000, 0x4000, 0x10000

	recordSize, orderAt, typeAt, referencesAt = 64, 40, 48, 52
	testSize                                  = 2 * blockSize
)

type image []byte

func newImage() image {
	m := make(image, testSize)
	copy(m[noteAt+nameAt:], noteName)
	copy(m[noteAt+textAt:], fmt.Sprintf("SYMBOL(init_top_pgt)=%x\nNUMBER(phys_base)=0\nSYMBOL(mem_section)=%x\nOFFSET(mem_section.section_mem_map)=0\n"+
		"SIZE(page)=%d\nOFFSET(page.private)=%d\nOFFSET(page._mapcount)=%d\nOFFSET(page._refcount)=%d\nNUMBER(PAGE_BUDDY_MAPCOUNT_VALUE)=-129\n",
		uint64(kernelMap+topAt), sectionsAt, recordSize, orderAt, typeAt, referencesAt))
	for at, value := range map[int]uint64{topAt: nextAt | entryPresent, nextAt: entryHuge | entryPresent, sectionsAt: sectionsAt + 8, sectionsAt + 8: recordsAt | 7} {
		binary.LittleEndian.PutUint64(m[at:], value)
	}
	return m
}

func (m image) set(page, field int, value int32) {
	binary.LittleEndian.PutUint32(m[recordsAt+page*recordSize+field:], uint32(value))
}

func (m image) free(page int, order int32) {
	m.set(page, typeAt, -129)
	m.set(page, orderAt, order)
}

func (m image) find() ([]layer.Extent, error) {
	return Find(Memory{ReaderAt: bytes.NewReader(m), Size: testSize}, noteAt, []layer.Extent{{Length: testSize}})
}

func TestOnlyWholeFreeBlocksCount(t *testing.T) {
	m := newImage()
	m.free(256, 4)
	m.free(272, 3)
	m.free(300, 0) // too small to be worth a gap
	m.free(328, 4) // not aligned
	m.free(512, 5)
	m.set(530, referencesAt, 1) // the order is left from before a split
	m.free(640, maxOrder+1)
	m.free(1024, maxOrder)
	free, err := m.find()
	require.NoError(t, err)
	require.Equal(t, []layer.Extent{{Offset: 256 * pageSize, Length: 24 * pageSize}, {Offset: blockSize, Length: blockSize}}, free)
}

func TestWrongRecordsGiveAnErrorOrRangesWithinTheMemory(t *testing.T) {
	random, m, refused := rand.New(rand.NewPCG(1, 2)), newImage(), 0
	m.free(1024, maxOrder)
	for range 2000 {
		at := []int{noteAt + random.IntN(300), topAt + random.IntN(8), nextAt + random.IntN(8), sectionsAt + random.IntN(16)}[random.IntN(4)]
		sound := m[at]
		m[at] = []byte{byte(random.Uint32()), '-', '9'}[random.IntN(3)]
		free, err := m.find()
		if m[at] = sound; err != nil {
			refused++
		}
		require.Empty(t, layer.Subtract(free, []layer.Extent{{Length: testSize}}))
	}
	require.Greater(t, refused, 500)
}
