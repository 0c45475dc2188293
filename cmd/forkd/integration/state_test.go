package integration

import (
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/forkd/forkd/bridge/api"
	"github.com/forkd/forkd/bridge/client"
	"github.com/forkd/forkd/cmd/forkd/internal/daemontest"
)

func TestStateGoesThroughEveryKindOfCopy(t *testing.T) {
	journey := func(t *testing.T, d *daemontest.Daemon) {
		source := d.Start()
		source.Sh("echo one >note")
		source.Eval("x = 1")
		child := source.Fork()
		child.Sh("echo two >>note")
		child.Eval("x += 1")
		child.Branch("saved")
		child.Pause()
		d.RestartDaemon()
		assert.Equal(t, "one\ntwo", child.Sh("cat note"))
		assert.Equal(t, "one", source.Sh("cat note"))
		assert.Equal(t, child.ID, child.Sh("hostname"))

		pack, err := d.Pack(t.Context(), "saved")
		require.NoError(t, err)
		defer pack.Close()
		other := daemontest.New(t)
		_, err = other.Unpack(t.Context(), pack, client.UnpackOptions{})
		require.NoError(t, err)
		assert.Equal(t, "2", other.StartFrom("saved").Eval("x"))

		source.Rollback("saved")
		assert.Equal(t, "2", source.Eval("x"))
		source.Restart()
		assert.Equal(t, "one\ntwo", source.Sh("cat note"))
		assert.Contains(t, source.Eval("x"), "NameError")

		_, err = d.CreateSnapshot(t.Context(), api.SnapshotRequest{Tag: "built", From: "saved", Run: []string{"echo three >>note"}, Warm: "x += 5"})
		require.NoError(t, err)
		built := d.StartFrom("built")
		assert.Equal(t, []string{"one\ntwo\nthree", "7"}, []string{built.Sh("cat note"), built.Eval("x")})
	}
	t.Run("in a bubble", func(t *testing.T) { daemontest.Run(t, journey) })
	t.Run("in real time", func(t *testing.T) {
		t.Parallel()
		journey(t, daemontest.New(t))
	})
}

func TestTheExampleOfTheHarness(t *testing.T) {
	daemontest.Run(t, func(t *testing.T, d *daemontest.Daemon) {
		source := d.Start(api.ChildOptions{TTLSecs: new(60.0)})
		source.Sh("echo one >note")
		d.FailNext("Hypervisor.Load")
		_, err := d.Fork(t.Context(), source.ID, api.ChildOptions{})
		require.Error(t, err)
		d.RestartDaemon()
		assert.Equal(t, "one", source.Fork().Sh("cat note"))
		daemontest.Advance(time.Minute)
		assert.Equal(t, daemontest.Gone, source.State())
	})
}
