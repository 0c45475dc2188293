package testenv

import (
	"cmp"
	"encoding/json"
	"maps"
	"os"
	"path/filepath"
	"reflect"
	"slices"
	"strings"
	"testing"
	"time"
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

// StoredFields lists the JSON paths of each root, with the kind of value at each. No Go name appears in them.
// It does not look inside a root that another root holds, nor inside the types that are listed elsewhere.
func StoredFields(roots map[string]reflect.Type, elsewhere ...reflect.Type) (names []string) {
	whole := slices.AppendSeq(elsewhere, maps.Values(roots))
	var walk func(path string, kind reflect.Type)
	walkFields := func(path string, kind reflect.Type) {
		for field := range kind.Fields() {
			switch name, _, _ := strings.Cut(field.Tag.Get("json"), ","); {
			case name == "" && field.Anonymous:
				walk(path, field.Type)
			case name != "-" && field.IsExported():
				walk(path+"."+cmp.Or(name, field.Name), field.Type)
			}
		}
	}
	walk = func(path string, kind reflect.Type) {
		switch {
		case kind.Kind() == reflect.Pointer:
			walk(path, kind.Elem())
		case slices.Contains(whole, kind):
			names = append(names, path+" record")
		case kind == reflect.TypeFor[time.Time]():
			names = append(names, path+" time")
		case kind.Implements(reflect.TypeFor[json.Marshaler]()):
			names = append(names, path+" json")
		case kind.Kind() == reflect.Slice || kind.Kind() == reflect.Map:
			walk(path+"[]", kind.Elem())
		case kind.Kind() == reflect.Struct:
			walkFields(path, kind)
		default:
			names = append(names, path+" "+kind.Kind().String())
		}
	}
	for name, kind := range roots {
		walkFields(name, kind)
	}
	return names
}
