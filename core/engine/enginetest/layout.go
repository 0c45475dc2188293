package enginetest

import (
	"bytes"
	"encoding/binary"
	"errors"
	"hash/crc32"
	"io"
	"maps"
	"os"
	"slices"

	"github.com/forkd/forkd/core/guest/guesttest"
	"github.com/forkd/forkd/core/layer"
)

const (
	pageSize = 4096
	// A guest's memory has three records. The first never changes, so only the base of a chain has it.
	textAt, kernelAt, filesAt = 0, 1 << 20, 96 << 20
	text                      = "the kernel's text"
	headerSize                = 8
)

// encodeRecord puts the length and a checksum first, so that a page from another instant is noticed. Zeros are an empty record.
func encodeRecord(data []byte) []byte {
	header := binary.LittleEndian.AppendUint32(nil, uint32(len(data)))
	return append(binary.LittleEndian.AppendUint32(header, crc32.ChecksumIEEE(data)), data...)
}

func readRecord(from io.ReaderAt, offset int64) ([]byte, error) {
	header := make([]byte, headerSize)
	if _, err := from.ReadAt(header, offset); err != nil {
		return nil, err
	}
	data := make([]byte, binary.LittleEndian.Uint32(header))
	if _, err := from.ReadAt(data, offset+headerSize); err != nil {
		return nil, err
	} else if crc32.ChecksumIEEE(data) != binary.LittleEndian.Uint32(header[4:]) {
		return nil, errors.New("the guest's data is corrupt")
	}
	return data, nil
}

// pages are by their offsets. One that is missing was never written.
type pages map[int64][]byte

func layOut(saved guesttest.Memory) pages {
	all := pages{}
	for offset, data := range map[int64][]byte{textAt: []byte(text), kernelAt: saved.Kernel, filesAt: saved.Files} {
		for part := range slices.Chunk(encodeRecord(data), pageSize) {
			all[offset] = append(part, make([]byte, pageSize-len(part))...)
			offset += pageSize
		}
	}
	return all
}

func readMemory(pieces []layer.Piece) (guesttest.Memory, error) {
	reader, err := layer.NewReader(pieces)
	if err != nil {
		return guesttest.Memory{}, err
	}
	defer reader.Close()
	found, err := readRecord(reader, textAt)
	if err == nil && string(found) != text {
		err = errors.New("the guest's memory lacks its kernel")
	}
	kernel, kernelErr := readRecord(reader, kernelAt)
	files, filesErr := readRecord(reader, filesAt)
	return guesttest.Memory{Kernel: kernel, Files: files}, errors.Join(err, kernelErr, filesErr)
}

func (p pages) writeChanged(path string, size int64, before pages) (extents []layer.Extent, err error) {
	err = layer.Create(path, size, func(file *os.File) error {
		for _, offset := range slices.Sorted(maps.Keys(p)) {
			if !bytes.Equal(p[offset], before[offset]) {
				extents = layer.Append(extents, layer.Extent{Offset: offset, Length: pageSize})
				if _, err := file.WriteAt(p[offset], offset); err != nil {
					return err
				}
			}
		}
		return nil
	})
	return extents, err
}

// diskFile has its record at the start, where ext4 leaves zeros.
type diskFile string

func (d diskFile) Read() ([]byte, error) {
	file, err := os.Open(string(d))
	if err != nil {
		return nil, err
	}
	defer file.Close()
	return readRecord(file, 0)
}

func (d diskFile) Write(record []byte) error {
	file, err := os.OpenFile(string(d), os.O_WRONLY, 0)
	if err != nil {
		return err
	}
	_, err = file.Write(encodeRecord(record))
	return errors.Join(err, file.Close())
}
