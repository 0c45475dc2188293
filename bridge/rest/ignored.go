package rest

import (
	"context"
	"time"

	"github.com/forkd/forkd/bridge/api"
	"github.com/forkd/forkd/core/build/template"
	"github.com/forkd/forkd/core/config/document"
	"github.com/forkd/forkd/core/errdefs"
	"github.com/forkd/forkd/core/guest"
)

// matchTimeout bounds the work that one request's patterns can cause.
const matchTimeout = 30 * time.Second

// matchIgnored gives every client the command line's reading of an ignore file.
func matchIgnored(ctx context.Context, in *body[api.IgnoreRequest]) (result api.IgnoreResult, err error) {
	text, err := document.Text(in.Body.File)
	if err != nil {
		return result, errdefs.Invalid.Errorf("the ignore file: %w", err)
	}
	matcher, err := template.ParseIgnore(text)
	if err != nil {
		return result, err
	}
	ctx, cancel := context.WithTimeoutCause(ctx, matchTimeout, errdefs.TooLarge.Errorf("the ignore file has too many patterns to match in %s", matchTimeout))
	defer cancel()
	result = api.IgnoreResult{Ignored: make([]bool, len(in.Body.Paths)), Exceptions: matcher.Exclusions()}
	for i, name := range in.Body.Paths {
		if err := guest.CheckPath("paths", name); err != nil {
			return result, err
		} else if ctx.Err() != nil {
			return result, context.Cause(ctx)
		}
		if result.Ignored[i], err = matcher.MatchesOrParentMatches(name); err != nil {
			return result, errdefs.Invalid.Errorf("the patterns of files to ignore: %w", err)
		}
	}
	return result, nil
}
