// Package localfiles is the client's side of copying: it packs a directory, and
// stores what a guest sent. The guest chooses every name, so none is trusted.
package localfiles

import (
	"fmt"
	"path"
	"regexp"
	"runtime"
	"slices"
	"strings"
	"sync"
	"unicode/utf8"
)

const onWindows = runtime.GOOS == "windows"

// unfitForWindows matches separators, streams and wildcards, the endings that Windows drops, and its devices.
const unfitForWindows = `(?i)[\\:*?"<>|\x00-\x1f]|[. ]$|^(con|prn|aux|nul|conin\$|conout\$|(com|lpt)[0-9¹²³]) *(\.|$)`

// checkName refuses a part of a path that is anything but the name of a file.
func checkName(name string, windows bool) error {
	if name == "" || name == "." || name == ".." || strings.ContainsAny(name, "/\x00") {
		return fmt.Errorf("%q is not a file's name", name)
	}
	if windows && (!utf8.ValidString(name) || windowsMisreads()(name)) {
		return fmt.Errorf("%q cannot be a file's name on Windows", name)
	}
	return nil
}

var windowsMisreads = sync.OnceValue(func() func(string) bool { return regexp.MustCompile(unfitForWindows).MatchString })

// staysInside reports whether a link at name leads to a place in the same tree. Steps up
// must come first, since after another link they could not be counted.
func staysInside(name, target string, windows bool) bool {
	if target == "" || path.IsAbs(target) {
		return false
	}
	parts := slices.DeleteFunc(strings.Split(target, "/"), func(part string) bool { return part == "" || part == "." })
	for depth := strings.Count(name, "/"); depth > 0 && len(parts) > 0 && parts[0] == ".."; depth-- {
		parts = parts[1:]
	}
	return !slices.ContainsFunc(parts, func(part string) bool { return checkName(part, windows) != nil })
}
