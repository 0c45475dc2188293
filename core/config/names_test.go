package config

import (
	"cmp"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/forkd/forkd/core/base/testenv"
)

func TestReleasedKeysStay(t *testing.T) {
	var keys []string
	for _, s := range settings {
		keys = append(keys, s.key)
	}
	testenv.RequireReleased(t, "testdata/released.txt", keys)
}

func TestTheReferenceIsCurrent(t *testing.T) {
	var rows [][]string
	for _, s := range settings {
		require.NotEmpty(t, s.meaning, s.key)
		rows = append(rows, []string{"`" + s.key + "`", cmp.Or(s.shownDefault, "none"), s.meaning})
	}
	var page testenv.Page
	page.Paragraph("## Keys")
	page.Table([]string{"Key", "Default", "Meaning"}, rows)
	page.RequireIn(t, "../../docs/reference/configuration.md")
}
