package cli

import (
	"context"
	"errors"
	"regexp"
	"slices"
	"strings"

	"github.com/forkd/forkd/core/errdefs"
)

const (
	idStart  = "sb-"
	idLength = len(idStart) + 16
)

var idPrefix = regexp.MustCompile(`^(sb-)?[0-9a-f]{1,16}$`)

// wholeID completes the start of a sandbox's id. What matches none is left for the daemon to refuse.
func (daemon connection) wholeID(ctx context.Context, word string) (id string, err error) {
	if len(word) == idLength || !idPrefix.MatchString(word) {
		return word, nil
	}
	if *daemon.listed == nil {
		if *daemon.listed, err = daemon.Sandboxes(ctx); err != nil {
			return "", err
		}
	}
	prefix := idStart + strings.TrimPrefix(word, idStart)
	matches := slices.DeleteFunc(idsOf(*daemon.listed), func(id string) bool { return !strings.HasPrefix(id, prefix) })
	if len(matches) > 1 {
		return "", errdefs.Conflict.Errorf("%d sandboxes have an id that starts with %s, such as %s and %s: type more of it", len(matches), word, matches[0], matches[1])
	}
	return append(matches, word)[0], nil
}

// idOrTag tells which of the two a word is. A tag, such as "db", wins over an id that starts with it.
func (daemon connection) idOrTag(ctx context.Context, word string) (id, tag string, err error) {
	if len(word) < idLength && idPrefix.MatchString(word) {
		if _, err := daemon.SnapshotInfo(ctx, word); !errors.Is(err, errdefs.NotFound) {
			return "", word, err
		}
	}
	if id, err = daemon.wholeID(ctx, word); strings.HasPrefix(id, idStart) {
		return id, "", nil
	}
	return "", word, err
}
