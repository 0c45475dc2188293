package uffd

import (
	"bytes"
	"cmp"
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"net"
	"slices"
	"time"

	"golang.org/x/sys/unix"
)

const (
	maxHandshake     = 64 << 10
	handshakeTimeout = time.Minute
)

// region is a range of the VMM's addresses, and where it lies in the view.
type region struct {
	Address  uint64 `json:"base_host_virt_addr"`
	Size     uint64 `json:"size"`
	Offset   uint64 `json:"offset"`
	PageSize uint64 `json:"page_size"`
}

func (r region) pages() span {
	return span{int64(r.Offset / pageSize), int64((r.Offset + r.Size) / pageSize)}
}

func (r region) addressOf(page int64) uint64 { return r.Address + uint64(page)*pageSize - r.Offset }

// pagesAt returns the pages that the region has between two addresses.
func (r region) pagesAt(start, end uint64) span {
	start, end = max(start, r.Address), min(end, r.Address+r.Size)
	if start >= end {
		return span{}
	}
	return span{int64((start - r.Address + r.Offset) / pageSize), int64((end - r.Address + r.Offset + pageSize - 1) / pageSize)}
}

// regions cover a view exactly, in order.
type regions []region

func (rs regions) holding(page int64) region {
	return rs[slices.IndexFunc(rs, func(r region) bool { return page < r.pages().end })]
}

func (rs regions) pageAt(address uint64) (int64, error) {
	for _, r := range rs {
		if pages := r.pagesAt(address, address+1); !pages.empty() {
			return pages.first, nil
		}
	}
	return 0, fmt.Errorf("the fault at %#x is outside the guest's memory", address)
}

func (rs regions) check(size uint64) error {
	slices.SortFunc(rs, func(a, b region) int { return cmp.Compare(a.Offset, b.Offset) })
	var end uint64
	for i, r := range rs {
		switch {
		case r.PageSize != pageSize:
			return fmt.Errorf("it has pages of %d bytes, and only those of %d are served", r.PageSize, pageSize)
		case (r.Address|r.Size)%pageSize != 0 || r.Address+r.Size <= r.Address:
			return fmt.Errorf("the region of %d bytes at %#x is not a range of whole pages", r.Size, r.Address)
		case r.Offset != end || r.Size > size-end:
			return fmt.Errorf("the region of %d bytes at offset %d does not fit a snapshot of %d", r.Size, r.Offset, size)
		case slices.ContainsFunc(rs[:i], func(other region) bool { return !other.pagesAt(r.Address, r.Address+r.Size).empty() }):
			return fmt.Errorf("the region at %#x overlaps another", r.Address)
		}
		end += r.Size
	}
	if end != size {
		return fmt.Errorf("its regions have %d bytes, and the snapshot %d", end, size)
	}
	return nil
}

// awaitVMM takes one handshake and closes the listener, so that a second VMM is
// refused and does not hang. It may return a descriptor along with an error.
func awaitVMM(ctx context.Context, listener net.Listener, size int64) (*faultFD, regions, error) {
	defer listener.Close()
	defer context.AfterFunc(ctx, func() { listener.Close() })()
	conn, err := listener.Accept()
	if err != nil {
		return nil, nil, err
	}
	defer conn.Close()
	defer context.AfterFunc(ctx, func() { conn.Close() })()
	_ = conn.SetReadDeadline(time.Now().Add(handshakeTimeout))

	var layout regions
	faults, start, err := receiveFD(conn.(*net.UnixConn))
	if err == nil {
		err = json.NewDecoder(io.LimitReader(io.MultiReader(bytes.NewReader(start), conn), maxHandshake)).Decode(&layout)
	}
	if err == nil {
		err = layout.check(uint64(size))
	}
	if err != nil {
		return faults, nil, fmt.Errorf("the VMM's handshake: %w", err)
	}
	return faults, layout, nil
}

// receiveFD also returns the text that came with the descriptor.
func receiveFD(conn *net.UnixConn) (*faultFD, []byte, error) {
	text, control := make([]byte, 1024), make([]byte, unix.CmsgSpace(4))
	textLength, controlLength, _, _, err := conn.ReadMsgUnix(text, control)
	if err != nil {
		return nil, nil, err
	}
	var fds []int
	messages, _ := unix.ParseSocketControlMessage(control[:controlLength])
	for _, message := range messages {
		rights, _ := unix.ParseUnixRights(&message)
		fds = append(fds, rights...)
	}
	if len(fds) != 1 {
		for _, fd := range fds {
			_ = unix.Close(fd)
		}
		return nil, nil, errors.New("it must carry exactly one descriptor")
	}
	faults, err := adoptFaultFD(fds[0])
	return faults, text[:textLength], err
}
