// Package ignore matches names against patterns as git does those of a .gitignore.
package ignore

import (
	"path"
	"slices"
	"strings"

	"github.com/bmatcuk/doublestar/v4"
)

type rule struct {
	// under is the directory of the rule's file, with a final slash, or empty for the top.
	under, glob                 string
	negated, dirsOnly, anchored bool
}

// Rules are in the order of their strength, the weakest first.
type Rules []rule

// With adds the lines of a file in the directory dir. The receiver stays as it is.
func (r Rules) With(dir string, lines []string) Rules {
	r = slices.Clip(r)
	for _, line := range lines {
		if parsed, ok := parse(line); ok {
			if dir != "" {
				parsed.under = strings.TrimSuffix(dir, "/") + "/"
			}
			r = append(r, parsed)
		}
	}
	return r
}

// Lines splits a file, which may have a byte-order mark and Windows's line ends.
func Lines(text []byte) []string {
	return strings.Split(strings.ReplaceAll(strings.TrimPrefix(string(text), "\ufeff")+"\n", "\r\n", "\n"), "\n")
}

func parse(line string) (r rule, ok bool) {
	for strings.HasSuffix(line, " ") && !strings.HasSuffix(line, `\ `) {
		line = line[:len(line)-1]
	}
	if strings.HasPrefix(line, "#") {
		return r, false
	}
	line, r.negated = strings.CutPrefix(line, "!")
	line, r.dirsOnly = strings.CutSuffix(line, "/")
	r.anchored = strings.Contains(line, "/")
	r.glob = toDoublestar.Replace(strings.TrimPrefix(line, "/"))
	if strings.HasSuffix(r.glob, "/**") { // for git that is what is inside, and not the directory itself
		r.glob += "/*"
	}
	return r, r.glob != "" && doublestar.ValidatePattern(r.glob)
}

// Git has no braces, and the library no named classes.
var toDoublestar = strings.NewReplacer(`\\`, `\\`, `\{`, `\{`, `\}`, `\}`, "{", `\{`, "}", `\}`,
	"[:digit:]", "0-9", "[:alpha:]", "a-zA-Z", "[:alnum:]", "a-zA-Z0-9", "[:lower:]", "a-z", "[:upper:]", "A-Z", "[:xdigit:]", "0-9a-fA-F")

// Match says whether the name itself is ignored. Its directories are the caller's to ask about.
func (r Rules) Match(name string, isDir bool) bool {
	for _, rule := range slices.Backward(r) {
		rest, below := strings.CutPrefix(name, rule.under)
		if !rule.anchored {
			rest = path.Base(rest)
		}
		if below && (isDir || !rule.dirsOnly) && doublestar.MatchUnvalidated(rule.glob, rest) {
			return !rule.negated
		}
	}
	return false
}

// Excluding is the rules of a diff or a merge, which no pattern can open .git to.
func Excluding(patterns []string) Rules {
	return Rules{}.With("", patterns).With("", []string{".git", ".forkd-draft-*"})
}
