package image

import (
	"bytes"
	"context"
	"debug/elf"
	"encoding/binary"
	"errors"
	"fmt"
	"io"

	"github.com/forkd/forkd/core/errdefs"
)

const maxKernelBytes = 512 << 20

// Offsets in the x86 boot header (Linux, Documentation/arch/x86/boot.rst).
const (
	setupSectorsAt  = 0x1f1
	bootMagicAt     = 0x202
	bootVersionAt   = 0x206
	payloadOffsetAt = 0x248
	payloadLengthAt = 0x24c
	bootHeaderEnd   = 0x250
)

// ImportKernel stores a host's kernel in the form that VMMs boot: an ELF file
// as it is, and of a bzImage the ELF file inside.
func (s *Store) ImportKernel(ctx context.Context, path string) (Digest, error) {
	file, err := openRegular(path)
	if err != nil {
		return "", err
	}
	defer file.Close()
	header := make([]byte, bootHeaderEnd)
	if _, err := file.ReadAt(header, 0); err != nil && !errors.Is(err, io.EOF) {
		return "", err
	}
	if isELF(header) {
		return s.put(ctx, file)
	}
	if !isBzImage(header) {
		return "", errdefs.Invalid.Errorf("%q is not a kernel: it is neither an ELF file nor a bzImage", path)
	}
	bzImage, err := readAtMost(file, maxKernelBytes)
	if err != nil {
		return "", errdefs.Invalid.Errorf("cannot read the kernel %q: %w", path, err)
	}
	return s.putELF(ctx, path, bzImage)
}

func (s *Store) putELF(ctx context.Context, name string, bzImage []byte) (Digest, error) {
	kernel, err := extractELF(bzImage)
	if err != nil {
		return "", errdefs.Invalid.Errorf("cannot unpack the kernel %q: %w", name, err)
	}
	return s.put(ctx, bytes.NewReader(kernel))
}

func isELF(data []byte) bool { return bytes.HasPrefix(data, []byte(elf.ELFMAG)) }

func isBzImage(data []byte) bool {
	return len(data) >= bootHeaderEnd && bytes.HasPrefix(data[bootMagicAt:], []byte("HdrS"))
}

func extractELF(bzImage []byte) ([]byte, error) {
	const sectorSize, firstVersionWithPayload, sizeFieldBytes = 512, 0x208, 4
	order := binary.LittleEndian
	if !isBzImage(bzImage) || order.Uint16(bzImage[bootVersionAt:]) < firstVersionWithPayload {
		return nil, errors.New("it has no boot header of version 2.08 or later")
	}
	setupSectors := int64(bzImage[setupSectorsAt])
	if setupSectors == 0 {
		setupSectors = 4
	}
	start := (setupSectors+1)*sectorSize + int64(order.Uint32(bzImage[payloadOffsetAt:]))
	end := start + int64(order.Uint32(bzImage[payloadLengthAt:]))
	if end > int64(len(bzImage)) || end-start <= sizeFieldBytes {
		return nil, errors.New("the file is cut short")
	}
	payload := bzImage[start:end]
	// Every payload ends with its unpacked size, but only gzip counts that as its own.
	size := int64(order.Uint32(payload[len(payload)-sizeFieldBytes:]))
	if !bytes.HasPrefix(payload, []byte(gzipMagic)) {
		payload = payload[:len(payload)-sizeFieldBytes]
	}
	if size > maxKernelBytes {
		return nil, fmt.Errorf("it would unpack to more than %d MiB", maxKernelBytes>>20)
	}
	kernel, err := decompress(payload, size)
	switch {
	case err != nil:
		return nil, err
	case int64(len(kernel)) != size:
		return nil, fmt.Errorf("it unpacks to %d bytes and not the %d that it declares", len(kernel), size)
	case !isELF(kernel):
		return nil, errors.New("its payload is not an ELF file")
	}
	return kernel, nil
}
