package image

import (
	"bytes"
	"encoding/binary"
	"io"
	"os"

	"github.com/Microsoft/hcsshim/ext4/tar2ext4"
)

// WriteExt4 turns a tar stream into a compact read-only file system. It needs
// neither root nor an unpacked tree to keep owners, modes and device nodes.
func WriteExt4(archive io.Reader, file *os.File) error {
	if err := tar2ext4.ConvertTarToExt4(archive, file); err != nil {
		return err
	}
	return padInodeBitmaps(file)
}

// padInodeBitmaps sets the bits past each group's last inode. tar2ext4 leaves
// them clear, which Linux ignores but e2fsck reports as damage.
func padInodeBitmaps(file *os.File) error {
	const (
		blockSize        = 4096
		inodeCountAt     = 1024
		inodesPerGroupAt = 1024 + 0x28
		descriptorSize   = 32
		inodeBitmapAt    = 4
	)
	var err error
	field := func(offset int64) int64 {
		var value uint32
		if err == nil {
			err = binary.Read(io.NewSectionReader(file, offset, 4), binary.LittleEndian, &value)
		}
		return int64(value)
	}
	inodes, perGroup := field(inodeCountAt), field(inodesPerGroupAt)
	padding := bytes.Repeat([]byte{0xff}, blockSize-int(perGroup/8))
	for group := int64(0); group*perGroup < inodes && err == nil; group++ {
		bitmap := field(blockSize + group*descriptorSize + inodeBitmapAt)
		if err == nil {
			_, err = file.WriteAt(padding, bitmap*blockSize+perGroup/8)
		}
	}
	return err
}
