package renewal

import (
	"bytes"
	"os"
	"strconv"
	"strings"
	"unsafe"

	"golang.org/x/sys/unix"
)

// address is a place in another process, or a word that may be one.
type address = uint64

const wordSize, pageSize = 8, 4096

// mapping is a line of /proc/PID/maps.
type mapping struct {
	start, end    address
	permissions   string
	offset        uint64
	device, inode uint64
	// isCharsetCache is for the file that glibc maps in nearly every process, for good.
	isCharsetCache bool
	// flags are the VmFlags, which only smaps has.
	flags []string
}

// mappings reads "maps", or "smaps", which costs as much as the process has memory.
func (p *process) mappings(file string) (all []mapping, err error) {
	text, err := os.ReadFile(p.path(file))
	for line := range bytes.Lines(text) {
		next := func(separator string) string {
			field, rest, _ := bytes.Cut(line, []byte(separator))
			line = rest
			return string(field)
		}
		number := func(separator string, base int) uint64 {
			value, _ := strconv.ParseUint(next(separator), base, 64)
			return value
		}
		if flags, ok := bytes.CutPrefix(line, []byte("VmFlags:")); ok && len(all) > 0 {
			all[len(all)-1].flags = strings.Fields(string(flags))
		} else if line[0] < 'A' || line[0] > 'Z' {
			all = append(all, mapping{
				start: number("-", 16), end: number(" ", 16), permissions: next(" "), offset: number(" ", 16),
				device: unix.Mkdev(uint32(number(":", 16)), uint32(number(" ", 16))), inode: number(" ", 10),
				isCharsetCache: bytes.HasSuffix(line, []byte("/gconv-modules.cache\n")),
			})
		}
	}
	return all, err
}

// read fills all of a slice of plain data, or reports false.
func read[T any](p *process, from address, into []T) bool {
	data := bytesOf(into)
	n, err := unix.ProcessVMReadv(p.pid, local(data), []unix.RemoteIovec{{Base: uintptr(from), Len: len(data)}}, 0)
	return err == nil && n == len(data)
}

func write[T any](p *process, to address, values ...T) error {
	data := bytesOf(values)
	_, err := unix.ProcessVMWritev(p.pid, local(data), []unix.RemoteIovec{{Base: uintptr(to), Len: len(data)}}, 0)
	return err
}

func bytesOf[T any](values []T) []byte {
	var one T
	return unsafe.Slice((*byte)(unsafe.Pointer(unsafe.SliceData(values))), len(values)*int(unsafe.Sizeof(one)))
}

func local(data []byte) []unix.Iovec {
	return []unix.Iovec{{Base: unsafe.SliceData(data), Len: uint64(len(data))}}
}

// mayPoint reports whether a word could be the address of something that malloc has returned.
func mayPoint(word address) bool { return word%wordSize == 0 && word >= 1<<20 && word < 1<<47 }
