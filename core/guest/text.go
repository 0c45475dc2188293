package guest

import (
	"maps"
	"regexp"
	"slices"
	"strings"

	"github.com/forkd/forkd/core/errdefs"
)

// maxArgument is Linux's limit on one argument or variable.
const maxArgument = 128<<10 - 1

var serviceName = regexp.MustCompile(`^[a-zA-Z0-9._-]{0,255}$`)

// CheckService refuses what cannot name a Compose service.
func CheckService(name string) error {
	if !serviceName.MatchString(name) {
		return errdefs.Invalid.Errorf("service: %.60q is not the name of a Compose service", name)
	}
	return nil
}

// CheckText refuses what cannot be passed to a program. field names it in the error.
func CheckText(field string, texts ...string) error {
	for _, text := range texts {
		if strings.ContainsRune(text, 0) {
			return errdefs.Invalid.Errorf("%s: %.60q holds a NUL character", field, text)
		}
		if len(text) > maxArgument {
			return errdefs.Invalid.Errorf("%s: %.60q… is over Linux's limit of 128 KiB for one entry", field, text)
		}
	}
	return nil
}

// CheckEnv refuses variables that cannot be in an environment.
func CheckEnv(env map[string]string) error {
	for name, value := range env {
		if name == "" || strings.Contains(name, "=") {
			return errdefs.Invalid.Errorf("env: %.60q is not a variable's name", name)
		}
		if err := CheckText("env", name+"="+value); err != nil {
			return err
		}
	}
	return nil
}

// MergeEnv lays overrides over NAME=value entries. The same input gives the same order.
func MergeEnv(base []string, overrides map[string]string) []string {
	merged := slices.DeleteFunc(slices.Clone(base), func(entry string) bool {
		name, _, _ := strings.Cut(entry, "=")
		_, overridden := overrides[name]
		return overridden
	})
	for _, name := range slices.Sorted(maps.Keys(overrides)) {
		merged = append(merged, name+"="+overrides[name])
	}
	return merged
}
