package document

import (
	"fmt"
	"math"
	"regexp"
	"strconv"

	"github.com/docker/go-units"
)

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
