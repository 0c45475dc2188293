package testenv

import (
	"os"
	"path/filepath"
	"slices"
	"strings"
	"testing"
)

// RequireReleased fails if a name in the file is gone, or if one is not in it yet.
// With FORKD_RECORD_NAMES set it adds those. Nothing ever takes one out.
func RequireReleased(t testing.TB, file string, names []string) {
	t.Helper()
	text, _ := os.ReadFile(file)
	released := strings.FieldsFunc(string(text), func(r rune) bool { return r == '\n' })
	sorted := func(names []string) []string { return slices.Compact(slices.Sorted(slices.Values(names))) }
	without := func(names, others []string) []string {
		others = sorted(others)
		return slices.DeleteFunc(sorted(names), func(name string) bool {
			_, found := slices.BinarySearch(others, name)
			return found
		})
	}
	if gone := without(released, names); len(gone) > 0 {
		t.Errorf("users rely on these, which have gone or changed:\n%s", strings.Join(gone, "\n"))
	}
	if added := without(names, released); len(added) > 0 && os.Getenv("FORKD_RECORD_NAMES") == "" {
		t.Errorf("these are new. If they are meant for users, `make names` records them:\n%s", strings.Join(added, "\n"))
	} else if len(added) > 0 {
		_ = os.MkdirAll(filepath.Dir(file), 0o755)
		if err := os.WriteFile(file, []byte(strings.Join(sorted(append(released, added...)), "\n")+"\n"), 0o644); err != nil {
			t.Fatal(err)
		}
	}
}
