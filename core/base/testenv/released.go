package testenv

import (
	"encoding/json"
	"os"
	"path/filepath"
	"reflect"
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

// StoredFields lists the leaves of a type's JSON.
func StoredFields(path string, kind reflect.Type) (names []string) {
	switch {
	case kind.Implements(reflect.TypeFor[json.Marshaler]()):
		return []string{path + " " + kind.Name()}
	case kind.Kind() == reflect.Pointer:
		return StoredFields(path, kind.Elem())
	case kind.Kind() == reflect.Slice || kind.Kind() == reflect.Map:
		return StoredFields(path+"[]", kind.Elem())
	case kind.Kind() != reflect.Struct:
		return []string{path + " " + kind.Kind().String()}
	}
	for field := range kind.Fields() {
		switch name, _, _ := strings.Cut(field.Tag.Get("json"), ","); {
		case name == "-" || !field.IsExported():
		case name == "" && field.Anonymous:
			names = append(names, StoredFields(path, field.Type)...)
		case name == "":
			names = append(names, StoredFields(path+"."+field.Name, field.Type)...)
		default:
			names = append(names, StoredFields(path+"."+name, field.Type)...)
		}
	}
	return names
}
