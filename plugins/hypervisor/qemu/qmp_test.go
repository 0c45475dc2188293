package qemu

import (
	"encoding/json"
	"io"
	"net"
	"strings"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/forkd/forkd/core/errdefs"
)

func TestAFullDiskIsToldFromOtherRefusals(t *testing.T) {
	for cause, class := range map[string]errdefs.Class{"No space left on device": errdefs.DiskFull, "Permission denied": errdefs.Internal} {
		ours, qemu := net.Pipe()
		go func() { _, _ = io.Copy(io.Discard, qemu) }()
		m := &monitor{conn: ours, decoder: json.NewDecoder(strings.NewReader(`{"error": {"desc": "Unable to open state: ` + cause + `"}}`))}
		require.Equal(t, class, errdefs.ClassOf(m.saveDevices("state")), cause)
		require.NoError(t, m.Close())
	}
}
