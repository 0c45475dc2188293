package freepages

import (
	"bytes"
	"encoding/binary"
	"errors"
	"fmt"
	"strconv"
	"strings"
)

const (
	// The note's text follows three words and its name.
	noteName, nameAt, textAt = "VMCOREINFO\x00", 12, 24
	// kernelMap is the virtual address of the kernel's image on x86-64.
	kernelMap = 0xffffffff80000000

	entryPresent, entryHuge = 1 << 0, 1 << 7
	entryAddress            = 0x000ffffffffff000
	bitsPerLevel, pageBits  = 9, 12
)

// kernel reads a guest's memory as its kernel does.
type kernel struct {
	Memory
	// topTable is the physical address of its page tables, which have levels levels.
	topTable int64
	levels   int
	// records is the virtual address of the array with a `struct page` for each page. The others are that type's size and offsets.
	records                                   uint64
	recordSize, typeAt, orderAt, referencesAt int64
	// buddy is the type of a page that begins a free block.
	buddy uint32
}

func openKernel(m Memory, vmcoreinfo int64) (*kernel, error) {
	note := make([]byte, pageSize)
	if err := m.read(note, vmcoreinfo); err != nil {
		return nil, err
	} else if !bytes.HasPrefix(note[nameAt:], []byte(noteName)) {
		return nil, errors.New("the kernel's VMCOREINFO is not where the guest says")
	}
	var err error
	text := "\n" + string(note[textAt:])
	value := func(name string) int64 {
		_, rest, _ := strings.Cut(text, "\n"+name+"=")
		digits, _, _ := strings.Cut(rest, "\n")
		number, failure := strconv.ParseInt(digits, 10, 64)
		if strings.HasPrefix(name, "SYMBOL") {
			var address uint64
			address, failure = strconv.ParseUint(digits, 16, 64)
			number = int64(address)
		}
		if failure != nil {
			err = fmt.Errorf("the kernel's VMCOREINFO lacks %s", name)
		}
		return number
	}
	k := &kernel{
		Memory: m, topTable: int64(uint64(value("SYMBOL(init_top_pgt)"))-kernelMap) + value("NUMBER(phys_base)"), levels: 4,
		recordSize: value("SIZE(page)"), typeAt: value("OFFSET(page._mapcount)"), orderAt: value("OFFSET(page.private)"), referencesAt: value("OFFSET(page._refcount)"),
		buddy: uint32(value("NUMBER(PAGE_BUDDY_MAPCOUNT_VALUE)")),
	}
	if strings.Contains(text, "\nNUMBER(pgtable_l5_enabled)=1\n") {
		k.levels = 5
	}
	sections, mapAt := uint64(value("SYMBOL(mem_section)")), uint64(value("OFFSET(mem_section.section_mem_map)"))
	if err != nil {
		return nil, err
	} else if k.recordSize < 8 || k.recordSize > 256 || min(k.typeAt, k.orderAt, k.referencesAt) < 0 || max(k.typeAt, k.referencesAt) > k.recordSize-4 || k.orderAt > k.recordSize-8 {
		return nil, errors.New("the kernel's VMCOREINFO describes no `struct page`")
	}
	first, err := k.pointerAt(sections)
	if err == nil {
		k.records, err = k.pointerAt(first + mapAt)
	}
	k.records &^= pageSize - 1 // the low bits are flags
	return k, err
}

func (k *kernel) pointerAt(address uint64) (uint64, error) {
	var pointer [8]byte
	err := k.readVirtual(pointer[:], address)
	return binary.LittleEndian.Uint64(pointer[:]), err
}

func (k *kernel) readVirtual(buffer []byte, address uint64) error {
	for len(buffer) > 0 {
		physical, left, err := k.translate(address)
		if err != nil {
			return err
		}
		count := min(left, int64(len(buffer)))
		if err := k.read(buffer[:count], physical); err != nil {
			return err
		}
		buffer, address = buffer[count:], address+uint64(count)
	}
	return nil
}

// translate also returns how many bytes follow in the same page.
func (k *kernel) translate(address uint64) (physical, left int64, err error) {
	var encoded [8]byte
	table := k.topTable
	for shift := pageBits + bitsPerLevel*(k.levels-1); ; shift -= bitsPerLevel {
		if err := k.read(encoded[:], table+int64(address>>shift%(1<<bitsPerLevel))*8); err != nil {
			return 0, 0, err
		}
		entry, size := binary.LittleEndian.Uint64(encoded[:]), int64(1)<<shift
		if entry&entryPresent == 0 {
			return 0, 0, errOutside
		} else if table = int64(entry & entryAddress); shift == pageBits || entry&entryHuge != 0 {
			within := int64(address % uint64(size))
			return table&^(size-1) + within, size - within, nil
		}
	}
}
