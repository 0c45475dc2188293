package cowdisk

import (
	"bytes"
	"os"
	"path/filepath"
	"sync"
	"sync/atomic"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/forkd/forkd/core/layer"
)

// testSize ends within a block.
const testSize = 4*blockSize + 512

type memoryBase struct {
	*bytes.Reader
	syncs atomic.Int64
}

func baseOf(content []byte) *memoryBase  { return &memoryBase{Reader: bytes.NewReader(content)} }
func filled(letter string, n int) []byte { return bytes.Repeat([]byte(letter), n) }

func (*memoryBase) Close() error { return nil }

func (b *memoryBase) Sync() error {
	b.syncs.Add(1)
	return nil
}

func create(t *testing.T) (*Disk, *memoryBase) {
	base := baseOf(filled("b", testSize))
	d, err := Create(filepath.Join(t.TempDir(), "disk"), testSize, nil, base, "")
	require.NoError(t, err)
	return d, base
}

func reload(t *testing.T, d *Disk) *Disk {
	require.NoError(t, d.Close())
	d, err := Load(d.dir, func([]string) (Base, error) { return baseOf(filled("b", testSize)), nil })
	require.NoError(t, err)
	return d
}

func write(t *testing.T, d *Disk, letter string, block int64) {
	_, err := d.WriteAt([]byte(letter), block*blockSize)
	require.NoError(t, err)
}

// firstLetters gives the first byte of each block.
func firstLetters(t *testing.T, d *Disk) string {
	content := make([]byte, testSize)
	_, err := d.ReadAt(content, 0)
	require.NoError(t, err)
	var letters []byte
	for offset := 0; offset < testSize; offset += blockSize {
		letters = append(letters, content[offset])
	}
	return string(letters)
}

func reboot(t *testing.T) {
	before := thisBoot
	thisBoot = func() int64 { return before() + 1 }
	t.Cleanup(func() { thisBoot = before })
}

func TestRebootKeepsWhatWasFlushedAndTrustsNothingElse(t *testing.T) {
	d, _ := create(t)
	write(t, d, "s", 0)
	require.NoError(t, d.Seal("one"))
	write(t, d, "f", 4)
	require.NoError(t, d.Sync())
	write(t, d, "u", 2)
	d = reload(t, d)
	require.Equal(t, "sbubf", firstLetters(t, d))

	// The journal's last entry reached the disk, with half of another, and its data did not.
	for suffix, at := range map[string]int64{dataSuffix: 2 * blockSize, journalSuffix: 4 * entrySize} {
		file, err := os.OpenFile(overlayPath(d.dir, 1, suffix), os.O_WRONLY, 0)
		require.NoError(t, err)
		_, err = file.WriteAt(make([]byte, entrySize/2), at)
		require.NoError(t, err)
		require.NoError(t, file.Close())
	}
	reboot(t)
	d = reload(t, d)
	require.Equal(t, "sbbbf", firstLetters(t, d))

	write(t, d, "n", 1)
	require.NoError(t, d.Sync())
	reboot(t)
	d = reload(t, d)
	require.Equal(t, "snbbf", firstLetters(t, d))
	require.NoError(t, d.Seal("two"))
	extents, err := d.Export("two", filepath.Join(t.TempDir(), "export"))
	require.NoError(t, err)
	require.Equal(t, []layer.Extent{{Length: 2 * blockSize}, {Offset: 4 * blockSize, Length: 512}}, extents)
	require.NoError(t, d.Close())
}

func TestFlushCoversWhatAKilledProcessWrote(t *testing.T) {
	d, _ := create(t)
	write(t, d, "k", 3)
	d = reload(t, d)
	require.NoError(t, d.Sync())
	reboot(t)
	d = reload(t, d)
	require.Equal(t, "bbbkb", firstLetters(t, d))
	require.NoError(t, d.Close())
}

func TestFlushTouchesNoFileUnlessSomethingWasWritten(t *testing.T) {
	d, base := create(t)
	require.NoError(t, d.Sync())
	require.Zero(t, base.syncs.Load())
	write(t, d, "w", 0)
	require.NoError(t, d.Sync())
	require.EqualValues(t, 1, base.syncs.Load(), "flushed data is of no use without what lies beneath")

	require.NoError(t, d.overlays[0].close())
	require.NoError(t, d.Sync())
}

func TestSealsAndRebasesLoseNoConcurrentWrite(t *testing.T) {
	d, _ := create(t)
	var writers sync.WaitGroup
	stop := make(chan struct{})
	for block := range int64(4) {
		writers.Go(func() {
			for value := byte(0); ; value++ {
				var read [1]byte
				_, writeErr := d.WriteAt([]byte{value}, block*blockSize)
				syncErr := d.Sync()
				if _, err := d.ReadAt(read[:], block*blockSize); err != nil || writeErr != nil || syncErr != nil || read[0] != value {
					t.Errorf("wrote %d and read %d: %v, %v, %v", value, read[0], writeErr, syncErr, err)
				}
				select {
				case <-stop:
					return
				default:
				}
			}
		})
	}
	content, path := filled("b", testSize), filepath.Join(t.TempDir(), "export")
	for _, name := range "abcdefghijklmnop" {
		require.NoError(t, d.Seal(string(name)))
		extents, err := d.Export(string(name), path)
		require.NoError(t, err)
		exported, err := os.ReadFile(path)
		require.NoError(t, err)
		content = bytes.Clone(content)
		for _, extent := range extents {
			copy(content[extent.Offset:extent.End()], exported[extent.Offset:])
		}
		require.NoError(t, d.Rebase(string(name), nil, baseOf(content)))
	}
	close(stop)
	writers.Wait()
	require.NoError(t, d.Close())
}

func TestADiscardThatASealHasOvertakenFreesNothing(t *testing.T) {
	d, _ := create(t)
	write(t, d, "s", 0)
	d.BeginDiscard()
	require.NoError(t, d.Seal("one"))
	write(t, d, "n", 1)
	require.NoError(t, d.Discard([]layer.Extent{{Length: testSize}}))
	require.Equal(t, "snbbb", firstLetters(t, d))
	require.NoError(t, d.Close())
}
