package policy

import (
	"errors"
	"regexp"
	"strings"
	"unicode/utf8"

	"golang.org/x/net/idna"
)

const maxNameBytes = 253

var (
	// Underscores are not for hosts, but service records and real hosts have them.
	plainName = regexp.MustCompile(`^([A-Za-z0-9_-]{1,63}\.)*[A-Za-z0-9_-]{1,63}$`)
	// Resolvers read a name that ends like this as an address, in decimal, octal or hex.
	numericEnd = regexp.MustCompile(`(^|\.)([0-9]+|0[xX][0-9a-fA-F]*)\.?$`)
	toASCII    = idna.New(idna.MapForLookup(), idna.BidiRule(), idna.StrictDomainName(false), idna.CheckHyphens(false))
)

// Canonical puts a name from the wire in lower case, without its final dot.
// It refuses any but letters, digits, "-" and "_" in labels, so that an
// escaped dot cannot pass for the border of a domain.
func Canonical(name string) (canonical string, ok bool) {
	name = strings.TrimSuffix(name, ".")
	if len(name) > maxNameBytes || !plainName.MatchString(name) {
		return "", false
	}
	return strings.ToLower(name), true
}

func endsInNumber(name string) bool { return numericEnd.MatchString(name) }

// parseName reads a name as a user writes it, in any script.
var sandboxID = regexp.MustCompile(`^sb-[0-9a-f]{8,}$`)

func parseName(text string) (string, error) {
	switch {
	case text == "":
		return "", errors.New("names no host")
	case sandboxID.MatchString(text):
		return "", errors.New("is a sandbox's id, and sandboxes cannot reach each other: run both as services of one Compose stack, or share a volume")
	case strings.Contains(text, "*"):
		return "", errors.New(`has a "*" that is not the first label of a domain, as in "*.example.com"; every public address is "0.0.0.0/0"`)
	case strings.Contains(text, "/"):
		return "", errors.New("has a path or a prefix length after a name: give the host alone")
	}
	ascii, err := toASCII.ToASCII(text)
	name, ok := Canonical(ascii)
	if err != nil || !ok || !utf8.ValidString(text) || endsInNumber(name) || strings.Contains("."+name, ".-") || strings.Contains(name+".", "-.") {
		return "", errors.New("is not a host name, an address or a CIDR")
	}
	return name, nil
}
