package plugin

import (
	"os"
	"path/filepath"
	"strings"
	"testing"

	"github.com/stretchr/testify/require"
	"google.golang.org/grpc"

	"github.com/forkd/forkd/core/errdefs"
)

func script(text string) []string { return []string{"sh", "-c", text} }

func TestAPluginOfANewerProtocolIsRefused(t *testing.T) {
	kind := Kind[any, any]{Name: "network", NewClient: func(grpc.ClientConnInterface) any { return nil }}
	_, _, err := kind.Start(Spec{Name: "newer", DataDir: t.TempDir(), Command: script("echo '1|2|unix|/absent|grpc'; exec sleep 60")})
	require.ErrorContains(t, err, `the network plugin "newer"`)
	require.ErrorContains(t, err, "Plugin version: 2")
}

func TestAPluginThatKeepsDyingIsRestartedEverMoreSlowly(t *testing.T) {
	starts := filepath.Join(t.TempDir(), "starts")
	sockets, err := os.Open(t.TempDir())
	require.NoError(t, err)
	p := &Process{command: script("echo started >>" + starts), sockets: sockets}
	defer p.Close()
	for _, factor := range []int{0, 1, 2, 4} {
		_, err := p.current()
		require.ErrorIs(t, err, errdefs.Unavailable)
		require.EqualValues(t, factor, p.delay/minRestartDelay)
	}
	log, err := os.ReadFile(starts)
	require.NoError(t, err)
	require.Equal(t, 4, strings.Count(string(log), "started"))
}
