package outbox

import (
	"fmt"
	"os"
	"path/filepath"
	"strings"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/forkd/forkd/core/guest/wire"
)

func TestAnItemOfFormatOneIsReadWhole(t *testing.T) {
	dir, key := t.TempDir(), strings.Repeat("a", wire.KeyLength)
	const golden = `{"format":%d,"key":%q,"method":"POST","url":"https://example.com/","headers":{"A":"b"},"body":"aGk=","outcome":"sent","attempts":2,"status":204}`
	require.NoError(t, os.WriteFile(filepath.Join(dir, key), fmt.Appendf(nil, golden, 1, key), 0o600))
	items, err := Ledger(dir).List()
	require.NoError(t, err)
	require.Equal(t, []Item{{
		Format: 1, Key: key, Method: "POST", URL: "https://example.com/", Headers: map[string]string{"A": "b"}, Body: []byte("hi"),
		Outcome: Sent, Attempts: 2, Status: 204,
	}}, items)
	require.NoError(t, os.WriteFile(filepath.Join(dir, key), fmt.Appendf(nil, golden, Format+1, key), 0o600))
	_, err = Ledger(dir).List()
	require.ErrorContains(t, err, "upgrade forkd")
}

func TestTheOldestAreForgotten(t *testing.T) {
	ledger := Ledger(filepath.Join(t.TempDir(), "outbox", "sandbox"))
	for i := range Remembered + 2 {
		_, err := ledger.Release(t.Context(), ItemOf(&wire.OutboxItem{Key: fmt.Sprintf("%032x", 1000-i), Body: fmt.Append(nil, i)}), Sender{})
		require.NoError(t, err)
	}
	require.NoError(t, ledger.Trim())
	items, err := ledger.List()
	require.NoError(t, err)
	require.Equal(t, []any{Remembered, "2"}, []any{len(items), string(items[0].Body)})
}
