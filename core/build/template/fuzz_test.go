package template

import (
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/forkd/forkd/core/config/document"
	"github.com/forkd/forkd/core/errdefs"
)

func FuzzTemplate(f *testing.F) {
	for _, text := range sameTemplate {
		f.Add([]byte(text))
	}
	f.Fuzz(func(t *testing.T, text []byte) {
		for _, name := range FileNames[1:] {
			root, err := document.Parse(name, text)
			if _, err := decode(name, root, err); err != nil {
				require.ErrorIs(t, err, errdefs.Invalid)
				require.ErrorContains(t, err, name)
			}
		}
	})
}
