package qemu

import (
	"errors"
	"os"
	"path/filepath"
	"testing"

	"github.com/stretchr/testify/require"
	"golang.org/x/sys/unix"

	"github.com/forkd/forkd/core/layer"
)

func TestBothWaysFindTheWrittenPagesAlone(t *testing.T) {
	const pages = 20_011 // more runs than one scan returns
	file, err := os.Create(filepath.Join(t.TempDir(), "memory"))
	require.NoError(t, err)
	defer file.Close()
	require.NoError(t, file.Truncate(pages*pageSize))
	memory, err := unix.Mmap(int(file.Fd()), 0, pages*pageSize, unix.PROT_READ|unix.PROT_WRITE, unix.MAP_PRIVATE)
	require.NoError(t, err)
	defer func() { require.NoError(t, unix.Munmap(memory)) }()
	var written []layer.Extent
	for page := int64(0); page+1 < pages; page += 3 {
		memory[page*pageSize] = memory[(page+1)*pageSize] + 1 // the second is only read
		written = append(written, layer.Extent{Offset: page * pageSize, Length: pageSize})
	}

	m, err := findMapping(os.Getpid(), pages*pageSize)
	require.NoError(t, err)
	pagemap, err := os.Open("/proc/self/pagemap")
	require.NoError(t, err)
	defer pagemap.Close()
	read, err := m.readEntries(pagemap)
	require.NoError(t, err)
	require.Equal(t, written, read)
	scanned, err := m.scan(pagemap, 0, 0)
	if errors.Is(err, unix.ENOTTY) {
		t.Skip("this kernel has no PAGEMAP_SCAN")
	}
	require.NoError(t, err)
	require.Equal(t, written, scanned)
}
