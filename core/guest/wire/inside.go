package wire

import (
	"encoding/json"
	"errors"
	"fmt"
	"net/url"
	"strings"

	"google.golang.org/protobuf/proto"
)

// What programs in the guest may hand to the host. The agent refuses more, and the host checks again.
const (
	// MaxItemBytes bounds an item of the outbox, and a child's result.
	MaxItemBytes = 64 << 10
	// MaxQueued bounds the items in an outbox.
	MaxQueued = 100
	// MaxAsks bounds the forks and waits under way in one guest.
	MaxAsks = 16
	// MaxChildren bounds the children that a guest has not yet waited for.
	MaxChildren = 500
	// KeyLength is that of an item's key, in hexadecimal digits.
	KeyLength = 32
)

// Check says why the item could never be released, if so.
func (item *OutboxItem) Check() error {
	if size := proto.Size(item); size > MaxItemBytes {
		return fmt.Errorf("the item has %d bytes, and the limit is %d", size, MaxItemBytes)
	} else if !IsKey(item.GetKey()) {
		return errors.New("the item's key is malformed")
	}
	if item.GetMethod() == "" && item.GetUrl() == "" && len(item.GetHeaders()) == 0 {
		if !json.Valid(item.GetBody()) {
			return errors.New("a message must be JSON")
		}
		return nil
	}
	if target, err := url.Parse(item.GetUrl()); err != nil || target.Hostname() == "" || (target.Scheme != "http" && target.Scheme != "https") {
		return fmt.Errorf("%.200q is not an http or https URL", item.GetUrl())
	} else if !isToken(item.GetMethod()) {
		return fmt.Errorf("%.40q is not an HTTP method", item.GetMethod())
	}
	for name, value := range item.GetHeaders() {
		if !isToken(name) || strings.ContainsFunc(value, func(r rune) bool { return (r < ' ' && r != '\t') || r == 0x7f }) {
			return fmt.Errorf("the header %.80q is malformed", name)
		}
	}
	return nil
}

// IsKey reports whether an item could have the key, which is then safe as a file's name.
func IsKey(key string) bool {
	return len(key) == KeyLength && strings.Trim(key, "0123456789abcdef") == ""
}

func isToken(text string) bool {
	return text != "" && !strings.ContainsFunc(text, func(r rune) bool { return r <= ' ' || r > '~' || strings.ContainsRune(`"(),/:;<=>?@[\]{}`, r) })
}
