package renewal

import (
	"bytes"
	"debug/elf"
	"slices"
)

const (
	// minCodeBytes spares a look at the many libraries that are too small to hold a cryptographic one.
	minCodeBytes = 256 << 10
	// maxTableBytes bounds what is read of a module's names, and of its variables.
	maxTableBytes = 16 << 20
)

// module is a program or a library, as one process has loaded it.
type module struct {
	base  address
	inode uint64
	// A library that is linked statically has no symbols, so it is known by the functions of libc that it calls.
	openSSL       *openSSL
	mayWipeOnFork bool
}

// findModules reads from memory, since a file may be deleted, or on a volume that is not served yet.
func (p *process) findModules(mappings []mapping) (modules []*module) {
	var first mapping
	for _, m := range mappings {
		if m.inode != 0 && m.offset == 0 {
			first = m
		}
		if m.inode == 0 || m.inode != first.inode || m.permissions != "r-xp" || m.end-m.start < minCodeBytes {
			continue
		}
		if at := slices.IndexFunc(p.modules, func(old *module) bool { return old.base == first.start && old.inode == first.inode }); at >= 0 {
			modules = append(modules, p.modules[at])
		} else {
			modules = append(modules, p.readModule(first))
		}
		first = mapping{}
	}
	return modules
}

func (p *process) startsWithELF(base address) bool {
	var magic [len(elf.ELFMAG)]byte
	return read(p, base, magic[:]) && string(magic[:]) == elf.ELFMAG
}

func (p *process) readModule(first mapping) *module {
	m, header := &module{base: first.start, inode: first.inode}, make([]elf.Header64, 1)
	if !p.startsWithELF(m.base) || !read(p, m.base, header) || elf.Class(header[0].Ident[elf.EI_CLASS]) != elf.ELFCLASS64 {
		return m
	}
	segments := make([]elf.Prog64, header[0].Phnum)
	if !read(p, m.base+header[0].Phoff, segments) {
		return m
	}
	var bias address
	if at := slices.IndexFunc(segments, func(s elf.Prog64) bool { return elf.ProgType(s.Type) == elf.PT_LOAD }); at >= 0 {
		bias = m.base - (segments[at].Vaddr - segments[at].Off)
	}
	var names []byte
	var bss, bssSize uint64
	for _, s := range segments {
		switch kind := elf.ProgType(s.Type); {
		case kind == elf.PT_DYNAMIC:
			names = p.symbolNames(bias, s)
		case kind == elf.PT_LOAD && s.Memsz > s.Filesz+bssSize:
			bss, bssSize = (bias+s.Vaddr+s.Filesz)&^(wordSize-1), s.Memsz-s.Filesz
		}
	}
	has := func(name string) bool { return bytes.Contains(names, []byte(name+"\x00")) }
	// glibc and musl have all these names too, as the ones that define them.
	if has("pthread_rwlock_wrlock") && !has("__libc_freeres") && !has("_dlstart") {
		if has("getpid") && (has("getentropy") || has("shmget")) {
			m.openSSL = newOpenSSL(m.base, bss, min(bssSize, maxTableBytes))
		}
		m.mayWipeOnFork = has("madvise") && !has("shmget")
	}
	return m
}

func (p *process) symbolNames(bias address, dynamic elf.Prog64) []byte {
	const entrySize = 2 * wordSize
	entries := make([]elf.Dyn64, min(dynamic.Memsz, maxTableBytes)/entrySize)
	if !read(p, bias+dynamic.Vaddr, entries) {
		return nil
	}
	value := func(tag elf.DynTag) uint64 {
		if at := slices.IndexFunc(entries, func(e elf.Dyn64) bool { return e.Tag == int64(tag) }); at >= 0 {
			return entries[at].Val
		}
		return 0
	}
	table, names := value(elf.DT_STRTAB), make([]byte, min(value(elf.DT_STRSZ), maxTableBytes))
	if table < bias { // glibc has relocated it, and musl has not
		table += bias
	}
	if !read(p, table, names) {
		return nil
	}
	return names
}
