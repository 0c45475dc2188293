package document

import (
	"fmt"
	"math"
	"regexp"
	"strconv"
	"strings"
)

// maxSize is far above any host's memory, and far enough below overflow to add to.
const maxSize = 1 << 50

var (
	decimalShape = regexp.MustCompile(`^\+?\d+(\.\d+)?([eE]\+?\d{1,2})?$`)
	groupedShape = regexp.MustCompile(`^[1-9]\d{0,2}([,\pZ]\d{3})+$`)
	// To some readers 1.500 is one and a half, and to others fifteen hundred.
	ambiguousShape = regexp.MustCompile(`^[1-9]\d{0,2}\.\d{3}$`)
	sizeShape      = regexp.MustCompile(`(?i)^(.*?\d)\pZ*(?:([kmgt])(?:i?b|i)?|b|bytes?)?$`)
)

func parseNumber(text string) (float64, bool) {
	// This takes the 0x, 0o and 0b of YAML and TOML, but not C's bare leading 0.
	if len(text) > 2 && text[0] == '0' && strings.Contains("xob", text[1:2]) {
		number, err := strconv.ParseInt(text, 0, 64)
		return float64(number), err == nil
	}
	text = strings.ReplaceAll(text, "_", "")
	if groupedShape.MatchString(text) {
		text = strings.Join(strings.FieldsFunc(text, func(r rune) bool { return r < '0' || r > '9' }), "")
	}
	if !decimalShape.MatchString(text) || ambiguousShape.MatchString(text) {
		return 0, false
	}
	number, err := strconv.ParseFloat(text, 64)
	return number, err == nil
}

// Count reads a whole number of at least least.
func Count(text string, least int) (int, error) {
	number, ok := parseNumber(text)
	if !ok || number != math.Trunc(number) || number < float64(least) || number > math.MaxInt32 {
		return 0, fmt.Errorf("want a whole number from %d to 2147483647, in plain digits", least)
	}
	return int(number), nil
}

// Size reads a size of at least the given number of bytes.
func Size(text string, least int64) (int64, error) {
	size, ok := parseSize(text)
	if !ok || size < float64(least) || size > maxSize {
		return 0, fmt.Errorf("want a size from %d to 1024TiB, as in 65536, 64KiB, 16MiB or 1.5GiB", least)
	}
	return int64(size), nil
}

// parseSize reads M, MB and MiB alike as 2^20, as is usual for memory.
func parseSize(text string) (float64, bool) {
	number, unit := text, ""
	if parts := sizeShape.FindStringSubmatch(text); parts != nil && !strings.HasPrefix(text, "0x") {
		number, unit = parts[1], strings.ToLower(parts[2])
	}
	size, ok := parseNumber(number)
	if unit == "" {
		return size, ok && size == math.Trunc(size)
	}
	// Before a unit, a comma may be a decimal mark.
	return math.Ldexp(size, 10*(1+strings.Index("kmgt", unit))), ok && !strings.Contains(number, ",")
}
