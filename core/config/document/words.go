package document

import (
	"fmt"
	"strings"
	"unicode/utf8"

	"github.com/agnivade/levenshtein"
)

// CheckEncoding refuses a value that lost characters when its file was read. name says what it is.
func (n Node) CheckEncoding(name string) error {
	if strings.ContainsRune(n.Text, utf8.RuneError) {
		return ErrorAt(n.Line, "%s has characters that are not UTF-8: save the file as UTF-8", name)
	}
	return nil
}

// CheckUnquoted refuses the quotes that an environment file or a word processor leaves in a value.
// Its error does not repeat the value, which may be a secret.
func CheckUnquoted(name, text string) error {
	if strings.IndexAny(text, `"'“‘`) == 0 {
		return fmt.Errorf("%s has quotes as part of its value: remove them", name)
	}
	return nil
}

// Nearest returns the known key that is most like an unknown one. It also
// compares the last parts of dotted keys, to catch a key in the wrong section.
func Nearest(unknown string, known []string) (nearest string) {
	const longestCompared = 100
	unknown = unknown[:min(len(unknown), longestCompared)]
	lastPart := func(key string) string { return key[strings.LastIndex(key, ".")+1:] }
	best := 2 * longestCompared
	for _, key := range known {
		distance := min(
			levenshtein.ComputeDistance(unknown, key),
			levenshtein.ComputeDistance(lastPart(unknown), lastPart(key))+1,
		)
		if distance < best {
			best, nearest = distance, key
		}
	}
	return nearest
}
