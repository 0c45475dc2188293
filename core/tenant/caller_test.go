package tenant

import (
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/forkd/forkd/core/errdefs"
)

func TestAContextWithNoCallerIsNotTheAdministrator(t *testing.T) {
	require.NoError(t, RequireAdmin(As(t.Context(), Admin), "this"))
	require.ErrorIs(t, RequireAdmin(t.Context(), "this"), errdefs.Forbidden)
	require.NotEqual(t, Admin, Caller(t.Context()))
	require.NotRegexp(t, namePattern, Caller(t.Context()), "no tenant can be given that name")
}
