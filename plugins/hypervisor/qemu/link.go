package qemu

import (
	"context"
	"fmt"
	"io"
	"net"
	"os"
	"slices"

	"github.com/forkd/forkd/core/base/fsutil"
	"github.com/forkd/forkd/core/plugin/network"
	"github.com/forkd/forkd/plugins/hypervisor/internal/vmm"
)

// noLink is a hub with one port.
const noLink = "hubport,hubid=0"

func linkKinds(major, minor int) []network.LinkKind {
	kinds := []network.LinkKind{network.LinkKind_LINK_KIND_ISOLATED, network.LinkKind_LINK_KIND_TAP}
	if slices.Compare([]int{major, minor}, []int{7, 2}) >= 0 { // the first with the netdev "stream"
		kinds = append(kinds, network.LinkKind_LINK_KIND_ENDPOINT)
	}
	return kinds
}

// netdevFor returns the value of -netdev, and the files for QEMU with any that it needs added.
func netdevFor(v *vmm.VMM, files []*os.File) (string, []*os.File, error) {
	const firstFile = 3
	switch v.Link.Kind {
	case network.LinkKind_LINK_KIND_TAP:
		// With a header on its frames, the NIC would offer offloads, and its snapshots would load on a tap alone.
		return fmt.Sprint("tap,fd=", firstFile+len(files)), files, nil
	case network.LinkKind_LINK_KIND_ENDPOINT:
		_ = os.Remove(v.Link.Endpoint) // that of a start that failed
		socket, err := fsutil.ListenUnix(v.Link.Endpoint)
		return fmt.Sprint("stream,server=on,addr.type=fd,addr.str=", firstFile+len(files)), append(files, socket), err
	default:
		return noLink, files, nil
	}
}

// awaitLink returns when a guest may send. QEMU sets up a stream in the
// background, and crashes on a frame that comes sooner. By the time it has
// hung up on a client, it is done.
func awaitLink(ctx context.Context, link *network.Link) {
	if link.Kind != network.LinkKind_LINK_KIND_ENDPOINT {
		return
	}
	conn, err := fsutil.DialUnix(ctx, link.Endpoint)
	if err != nil {
		return // QEMU has ended, which its monitor reports
	}
	defer conn.Close()
	defer context.AfterFunc(ctx, func() { conn.Close() })()
	_ = conn.(*net.UnixConn).CloseWrite()
	_, _ = io.Copy(io.Discard, conn)
}
