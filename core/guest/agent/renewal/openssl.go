package renewal

import (
	"errors"
	"math"
	"unsafe"
)

// OpenSSL notices a fork by its pid, which a child of ours keeps. But each thread's generators reseed when the
// primary's counter has moved, and the primary reseeds from the kernel when its seed is old. So two words renew
// them all, with no call into the process: it may be busy, and a static copy has no function to call.

// drbgTail is the part of a generator that is laid out alike in RAND_DRBG of 1.1.1 and PROV_DRBG of 3.0 and later.
type drbgTail struct {
	maxRequest                     uint64
	minEntropy, maxEntropy         uint64
	minNonce, maxNonce             uint64
	maxPersonal, maxAdditional     uint64
	generated, reseedInterval      uint32
	reseedTime, reseedTimeInterval int64
	// One of these is the counter, depending on the version. The other is a flag or a scratch value.
	counters [2]uint32
}

const (
	tailWords = int(unsafe.Sizeof(drbgTail{}) / wordSize)
	// leadingWords is the most that come before the tail.
	leadingWords = 24
)

// isSeeded is strict, since what passes is written to.
func (d *drbgTail) isSeeded() bool {
	const maxRequest, maxLength, maxTimeInterval = 1 << 16, math.MaxInt32, 1 << 20
	return d.maxRequest == maxRequest && d.minEntropy >= 16 && d.minEntropy <= 64 &&
		d.maxEntropy == maxLength && d.maxPersonal == maxLength && d.maxAdditional == maxLength &&
		d.reseedTimeInterval > 0 && d.reseedTimeInterval <= maxTimeInterval && d.counters[0] > 0
}

// openSSL is one copy of the library in a process.
type openSSL struct {
	// The module begins at base, and its variables that start as zero lie from bss to end.
	base, bss, end address
	// primary is the tail of its primary generator. There is none until something has been drawn.
	primary address
	// ruledOut has the pointers that lead to something else, by the place where each is stored.
	ruledOut map[address]address
	buffer   []address
}

func newOpenSSL(base, bss address, size uint64) *openSSL {
	const bufferWords = 2048
	return &openSSL{base: base, bss: bss, end: bss + size&^(wordSize-1), ruledOut: map[address]address{}, buffer: make([]address, bufferWords)}
}

func (p *process) expireOpenSSL() (err error) {
	for _, m := range p.modules {
		var tail [1]drbgTail
		if lib := m.openSSL; lib != nil && lib.primary != 0 && read(p, lib.primary, tail[:]) && tail[0].isSeeded() {
			// The seed first, so that a thread that sees the counter move gets nothing from the old one.
			err = errors.Join(err,
				write(p, lib.primary+address(unsafe.Offsetof(tail[0].reseedTime)), int64(0)),
				write(p, lib.primary+address(unsafe.Offsetof(tail[0].counters)), tail[0].counters[0]+1, tail[0].counters[1]+1))
		}
	}
	return err
}

func (p *process) findOpenSSL() {
	for _, m := range p.modules {
		var tail [1]drbgTail
		if lib := m.openSSL; lib != nil && (lib.primary == 0 || !read(p, lib.primary, tail[:]) || !tail[0].isSeeded()) {
			lib.primary = lib.findPrimary(p)
		}
	}
}

// findPrimary follows the pointers in the module's variables, so its cost does not grow with the heap.
func (lib *openSSL) findPrimary(p *process) (primary address) {
	var previous address
	for place := lib.bss; place < lib.end; {
		words := lib.buffer[:min(len(lib.buffer), int(lib.end-place)/wordSize)]
		if !read(p, place, words) {
			break
		}
		for _, word := range words {
			switch {
			case !mayPoint(word) || (word >= lib.base && word < lib.end):
			case previous == place-2*wordSize: // 3.0's default OSSL_LIB_CTX points at itself, then at a stack of its parts
				primary = lib.searchStack(p, word)
			default:
				primary = lib.follow(p, place, word)
			}
			if primary != 0 {
				return primary
			}
			previous, place = word, place+wordSize
		}
	}
	return 0
}

func (lib *openSSL) searchStack(p *process, stack address) address {
	var fields [2]address // an int that counts the items, and their array
	var buffer [32]address
	if !read(p, stack, fields[:]) {
		return 0
	}
	items := buffer[:min(int(uint32(fields[0])), len(buffer))]
	if !read(p, fields[1], items) {
		return 0
	}
	for i, item := range items {
		if primary := lib.follow(p, fields[1]+address(i)*wordSize, item); primary != 0 {
			return primary
		}
	}
	return 0
}

// follow tries a pointer as one to 1.1.1's primary, and as one to a later version's RAND_GLOBAL.
func (lib *openSSL) follow(p *process, place, pointer address) (primary address) {
	if !mayPoint(pointer) || lib.ruledOut[place] == pointer {
		return 0
	}
	var fields [3]address  // a lock, and then a parent and a type, or a seed source and the primary
	var context [2]address // an EVP_RAND_CTX: its method, and the provider's generator
	switch {
	case !read(p, pointer, fields[:]) || !mayPoint(fields[0]):
	case fields[2] == 0: // it may get a primary yet
		return 0
	case mayPoint(fields[2]) && read(p, fields[2], context[:]):
		primary = p.tailOf(context[1])
	case fields[1] == 0:
		primary = p.tailOf(pointer)
	}
	if primary == 0 {
		lib.ruledOut[place] = pointer
	}
	return primary
}

func (p *process) tailOf(drbg address) address {
	var words [leadingWords + tailWords]address
	// A generator at the very end of the heap is shorter than this.
	size := len(words)
	if !read(p, drbg, words[:]) {
		if size = min(size, int(pageSize-drbg%pageSize)/wordSize); !read(p, drbg, words[:size]) {
			return 0
		}
	}
	for i := 0; i+tailWords <= size; i++ {
		if (*drbgTail)(unsafe.Pointer(&words[i])).isSeeded() {
			return drbg + address(i)*wordSize
		}
	}
	return 0
}
