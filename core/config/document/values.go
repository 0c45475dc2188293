package document

import (
	"fmt"
	"math"
	"regexp"
	"slices"
	"strconv"
	"strings"
	"unicode/utf8"

	"github.com/agnivade/levenshtein"
	"github.com/docker/go-units"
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

// Suggest returns ": did you mean …?" with a known name that is one or two slips from an unknown one, or else nothing.
func Suggest(unknown string, known []string) string {
	const slips = 2
	near := slices.DeleteFunc(slices.Clone(known), func(name string) bool {
		return name == unknown || len(name) > len(unknown)+slips || len(name) < len(unknown)-slips
	})
	slices.Sort(near)
	if nearest := Nearest(unknown, near); nearest != "" && levenshtein.ComputeDistance(unknown, nearest) <= min(slips, len(unknown)/3) {
		return fmt.Sprintf(": did you mean %q?", nearest)
	}
	return ""
}

// maxSize is far above any host's memory, and far enough below overflow to add to.
const maxSize = 1 << 50

// ambiguous matches a fraction without a unit, and 1.500, which some read as fifteen hundred.
var ambiguous = regexp.MustCompile(`\.\d*[1-9]\d* ?[bB]?$|^[1-9]\d{0,2}\.\d{3}(\D|$)`)

// Count reads a whole number from least to most.
func Count(text string, least, most int) (int, error) {
	number, err := strconv.ParseFloat(text, 64)
	if err != nil || number != math.Trunc(number) || number < float64(least) || number > float64(most) || ambiguous.MatchString(text) {
		return 0, fmt.Errorf("want a whole number from %d to %d, in plain digits", least, most)
	}
	return int(number), nil
}

// Size reads a size of at least the given number of bytes. M, MB and MiB are all 2^20, as is usual for memory.
func Size(text string, least int64) (int64, error) {
	size, err := units.RAMInBytes(text)
	if err != nil || size < least || size > maxSize || ambiguous.MatchString(text) {
		return 0, fmt.Errorf("want a size from %d to 1024TiB, as in 65536, 64KiB, 16MiB or 1.5GiB", least)
	}
	return size, nil
}
