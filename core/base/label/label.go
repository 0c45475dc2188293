// Package label checks the tags and labels that users put on things.
package label

import (
	"regexp"
	"strings"

	"github.com/forkd/forkd/core/errdefs"
)

const maxLabels, maxKey, maxValue = 64, 128, 1024

// Check refuses labels that are too many, too long, or could not be named in a filter.
func Check(labels map[string]string) error {
	if len(labels) > maxLabels {
		return errdefs.Invalid.Errorf("labels: %d are given, and the limit is %d", len(labels), maxLabels)
	}
	for key, value := range labels {
		if key == "" || len(key) > maxKey || strings.Contains(key, "=") {
			return errdefs.Invalid.Errorf("labels: the key %.60q is not 1 to %d bytes without \"=\"", key, maxKey)
		}
		if len(value) > maxValue {
			return errdefs.Invalid.Errorf("labels: the value of %q is over the limit of %d bytes", key, maxValue)
		}
	}
	return nil
}

// Parse reads a filter of key=value entries.
func Parse(entries []string) (map[string]string, error) {
	labels := map[string]string{}
	for _, entry := range entries {
		key, value, ok := strings.Cut(entry, "=")
		if earlier, repeated := labels[key]; !ok || key == "" {
			return nil, errdefs.Invalid.Errorf("the label %.60q is not key=value", entry)
		} else if repeated && earlier != value {
			return nil, errdefs.Invalid.Errorf("the label %.60q is given two values", key)
		}
		labels[key] = value
	}
	return labels, nil
}

// Match reports whether labels has every entry of filter.
func Match(labels, filter map[string]string) bool {
	for key, wanted := range filter {
		if value, ok := labels[key]; !ok || value != wanted {
			return false
		}
	}
	return true
}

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
