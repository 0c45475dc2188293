package policy

import (
	"testing"

	"github.com/stretchr/testify/require"
)

// FuzzEntry matters because a policy is stored and passed on as text.
func FuzzEntry(f *testing.F) {
	for _, text := range []string{"10.0.0.0/8:80", "*.Example.com:443", "[2001:db8::1]:53", "bücher.example."} {
		f.Add(text)
	}
	f.Fuzz(func(t *testing.T, text string) {
		if entry, err := ParseEntry(text); err == nil {
			again, err := ParseEntry(entry.String())
			require.NoError(t, err)
			require.Equal(t, entry, again)
		}
	})
}
