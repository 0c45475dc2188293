package policy

import (
	"errors"
	"fmt"
	"net/netip"
	"slices"
	"strconv"
	"strings"

	"github.com/forkd/forkd/core/errdefs"
)

// maxEntryBytes has room for the longest name in any script.
const maxEntryBytes = 1024

// Entry is one line of a policy: a range or a name, on one port or on all.
type Entry struct {
	// Prefix is valid for a range or an address.
	Prefix netip.Prefix
	// Host is otherwise a name in the form that Canonical gives.
	Host string
	// Wildcard means the names below Host at any depth, and not Host itself.
	Wildcard bool
	// Port is 0 for every port and protocol.
	Port uint16
}

// ParseEntry reads "host", "*.host", an address or a CIDR, with an optional ":port".
func ParseEntry(text string) (Entry, error) {
	entry, err := parseEntry(text)
	if err != nil {
		return Entry{}, errdefs.Invalid.Errorf("the entry %.100q %w", text, err)
	}
	return entry, nil
}

// parseEntry's errors are predicates, which follow the entry in a sentence.
func parseEntry(text string) (entry Entry, err error) {
	switch {
	case len(text) > maxEntryBytes:
		return entry, fmt.Errorf("is over the limit of %d bytes", maxEntryBytes)
	case strings.Contains(text, "://"):
		return entry, errors.New(`is a URL: give its host alone, as in "example.com" or "example.com:443"`)
	}
	target, port, hasPort := cutPort(text)
	if hasPort {
		number, err := strconv.ParseUint(port, 10, 16)
		if err != nil || port[0] == '0' {
			return entry, errors.New("has a port that is not a number from 1 to 65535")
		}
		entry.Port = uint16(number)
	}
	if strings.ContainsAny(target, ":[") || endsInNumber(strings.Split(target, "/")[0]) {
		entry.Prefix, err = parseRange(target)
		return entry, err
	}
	target, entry.Wildcard = strings.CutPrefix(target, "*.")
	entry.Host, err = parseName(target)
	return entry, err
}

// cutPort takes the last colon for the port's unless it is within an IPv6 address.
func cutPort(text string) (target, port string, found bool) {
	colon := strings.LastIndexByte(text, ':')
	if colon < 0 || strings.Count(text, ":") > 1 && !strings.ContainsAny(text[:colon], "]/") {
		return text, "", false
	}
	return text[:colon], text[colon+1:], true
}

func parseRange(text string) (netip.Prefix, error) {
	if strings.HasPrefix(text, "[") && strings.HasSuffix(text, "]") {
		text = text[1 : len(text)-1]
	}
	address, _, hasBits := strings.Cut(text, "/")
	addr, err := netip.ParseAddr(address)
	if err != nil || addr.Zone() != "" {
		return netip.Prefix{}, errors.New("is not an address: write four numbers from 0 to 255 without leading zeros, or IPv6 without a zone")
	}
	prefix := netip.PrefixFrom(addr, addr.BitLen())
	if hasBits {
		if prefix, err = netip.ParsePrefix(text); err != nil {
			return prefix, fmt.Errorf("has a prefix length that is not a number from 0 to %d", addr.BitLen())
		}
	}
	if prefix != prefix.Masked() {
		return prefix, fmt.Errorf("has bits set past its prefix length: write %s for the range, or %s for the address", prefix.Masked(), addr)
	}
	if addr.Is4In6() {
		prefix = netip.PrefixFrom(addr.Unmap(), prefix.Bits()-96)
	}
	return prefix, nil
}

// String gives the entry in a form that ParseEntry reads back.
func (e Entry) String() string {
	text := e.Host
	switch {
	case e.Wildcard:
		text = "*." + text
	case e.Prefix.IsSingleIP() && e.Port != 0:
		return netip.AddrPortFrom(e.Prefix.Addr(), e.Port).String()
	case e.Prefix.IsSingleIP():
		text = e.Prefix.Addr().String()
	case e.Prefix.IsValid():
		text = e.Prefix.String()
	}
	if e.Port != 0 {
		text += ":" + strconv.Itoa(int(e.Port))
	}
	return text
}

// Covers reports whether the entry names this host and port.
func (e Entry) Covers(name string, port uint16) bool {
	name, ok := Canonical(name)
	return ok && e.hasName(name) && e.hasPort(port)
}

// OpensPrivate reports whether the entry is a range within a private one.
func (e Entry) OpensPrivate() bool {
	return slices.ContainsFunc(Private, func(private netip.Prefix) bool {
		return e.Prefix.Bits() >= private.Bits() && private.Contains(e.Prefix.Addr())
	})
}

func (e Entry) hasPort(port uint16) bool { return e.Port == 0 || e.Port == port }

// hasName takes a canonical name, which is never empty.
func (e Entry) hasName(name string) bool {
	if e.Wildcard {
		below, ok := strings.CutSuffix(name, e.Host)
		return ok && strings.HasSuffix(below, ".")
	}
	return name == e.Host
}
