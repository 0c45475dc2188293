package tenant

import (
	"context"
	"errors"
	"path/filepath"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/forkd/forkd/core/base/store"
	"github.com/forkd/forkd/core/errdefs"
)

func TestNextDaemonFinishesADeletionThatFailed(t *testing.T) {
	records, err := store.Open(filepath.Join(t.TempDir(), "store.db"))
	require.NoError(t, err)
	defer records.Close()
	r, err := Open(records)
	require.NoError(t, err)
	_, issued, err := r.Create("a", Settings{})
	require.NoError(t, err)
	session, _ := r.Enter(issued.Secret)
	context.AfterFunc(session.Valid, session.Leave)
	r.OnDelete(func(context.Context) error { return errors.New("stuck") })
	require.ErrorContains(t, r.Delete(t.Context(), "a"), "stuck")

	r, err = Open(records)
	require.NoError(t, err)
	_, works := r.Enter(issued.Secret)
	require.False(t, works)
	_, _, err = r.Create("a", Settings{})
	require.ErrorIs(t, err, errdefs.Conflict, "a namesake would inherit what is left")
	require.ErrorIs(t, r.ChargeDisk("a", 1), errdefs.OverQuota)

	var erased []string
	r.OnDelete(func(ctx context.Context) error {
		erased = append(erased, Caller(ctx))
		return nil
	})
	require.NoError(t, r.FinishDeletions(t.Context()))
	require.Equal(t, []string{"a"}, erased)
	require.Empty(t, r.List())
}
