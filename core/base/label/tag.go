package label

import (
	"regexp"

	"github.com/forkd/forkd/core/errdefs"
)

// DefaultTag names the snapshot that set-up prepares.
const DefaultTag = "python"

var tagPattern = regexp.MustCompile(`^[A-Za-z0-9_-]{1,64}$`)

// CheckTag refuses a malformed tag.
func CheckTag(tag string) error {
	if !tagPattern.MatchString(tag) {
		return errdefs.Invalid.Errorf("the tag %.80q is not 1 to 64 letters, digits, hyphens and underscores", tag)
	}
	return nil
}
