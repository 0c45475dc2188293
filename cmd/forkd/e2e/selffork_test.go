package e2e

import (
	"syscall"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/forkd/forkd/bridge/api"
	"github.com/forkd/forkd/core/base/testenv"
)

func (d *daemon) forking(t *testing.T, limit int) box {
	return d.spawnFrom(t, "python", api.ChildOptions{SelfForkLimit: &limit})[0]
}

func (d *daemon) forkedFromInside(t *testing.T) (children []box) {
	sandboxes, err := d.Sandboxes(within(t))
	require.NoError(t, err)
	for _, sandbox := range sandboxes {
		if sandbox.SelfForkIndex > 0 {
			children = append(children, box{sandbox, d})
		}
	}
	return children
}

func TestAGuestForksItselfAndWaits(t *testing.T) {
	b := shared.forking(t, 2)
	require.Equal(t, "[(1, [7, True], None), (2, None, 'its command or code failed with status 1')]", b.eval(t, `
import os
parent, index = os.uname().nodename, forkd.fork(2)
if index:
    forkd.exit([7 // (2 - index), os.uname().nodename != parent])
[(each.index, each.value, each.error) for each in forkd.wait()]`))
	eventually(t, "the children are gone", func() bool { return len(shared.forkedFromInside(t)) == 0 })
	refused := b.execWith(t, api.ExecRequest{User: "user", Args: shell("forkd fork")})
	require.NotZero(t, refused.ExitCode)
	require.Contains(t, refused.Stderr, "forkd: self_fork_limit is 2, and this sandbox's family has used 2 of it")
}

func TestForksFromInsideAreOffOrWithinTheQuota(t *testing.T) {
	testenv.NotInLab(t)
	const script = "python3 -c 'import forkd; forkd.fork(2)'"
	d := newTenantDaemon(t).newTenant(t, "small", api.Quota{MaxSandboxes: new(2)})
	b := d.forking(t, 2)
	require.Contains(t, b.try(t, script).Stderr, "max_sandboxes")
	require.Contains(t, b.try(t, "forkd exit").Stderr, "exit is for a child")
	require.Contains(t, b.sh(t, "[ $(forkd fork) = 0 ] || sleep 600; forkd wait 0.1"), `"error":"it had not finished when the wait timed out"`)
	eventually(t, "the child is gone", func() bool { return len(d.forkedFromInside(t)) == 0 })
	children, err := d.Fork(within(t), b.ID, api.ChildOptions{SelfForkLimit: new(0)})
	require.Contains(t, d.own(t, children, err)[0].try(t, script).Stderr, "ForkdError: this sandbox may not fork itself: start it with self_fork_limit")
}

func TestAWaitOutlastsTheDaemonAndAPause(t *testing.T) {
	testenv.NotInLab(t)
	d := newDaemon(t)
	b := d.forking(t, 1)
	script := "mkfifo /run/go; [ $(forkd fork) = 0 ] || forkd exit - </run/go; forkd wait >/run/part; mv /run/part /run/results"
	require.NoError(t, failure(d.StartProcess(within(t), b.ID, api.ProcessRequest{Args: shell(script)})))
	eventually(t, "the child is there", func() bool { return len(d.forkedFromInside(t)) == 1 })
	d.signal(t, syscall.SIGKILL)
	require.NoError(t, d.serve())
	b.do(t, d.Pause)
	child := d.forkedFromInside(t)[0]
	child.sh(t, "printf done >/run/go")
	require.JSONEq(t, `[{"index":1,"id":"`+child.ID+`","value":"done","error":null}]`, b.sh(t, "until [ -e /run/results ]; do sleep 0.1; done; cat /run/results"))
	require.Contains(t, b.try(t, "forkd fork").Stderr, "has used 1")
}
