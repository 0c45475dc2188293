package sandbox

import (
	"context"
	"time"

	"golang.org/x/sync/errgroup"

	"github.com/forkd/forkd/core/vm"
)

// bindInterval is the longest that a renewed child of a batch stays offline.
const bindInterval = 500 * time.Millisecond

// laterBinds opens the links of a batch's children many at a time, which costs far less CPU than one after each guest's renewal.
type laterBinds struct {
	ctx      context.Context
	launched chan struct{}
	group    errgroup.Group
}

func newLaterBinds(ctx context.Context) *laterBinds {
	return &laterBinds{ctx: ctx, launched: make(chan struct{})}
}

func (b *laterBinds) add(inst *vm.Instance, bind func(context.Context) error) {
	b.group.Go(func() error {
		select {
		case <-b.launched:
		case <-time.After(time.Until(time.Now().Truncate(bindInterval).Add(bindInterval))):
		}
		if inst.HasEnded() { // with its batch, or by itself, which its sandbox then reports
			return nil
		}
		return bind(b.ctx)
	})
}

// finish opens the rest at once.
func (b *laterBinds) finish() error {
	close(b.launched)
	return b.group.Wait()
}
