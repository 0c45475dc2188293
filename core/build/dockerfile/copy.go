package dockerfile

import (
	"errors"
	"fmt"
	"net/url"
	"path"
	"regexp"
	"strings"

	"github.com/moby/buildkit/frontend/dockerfile/instructions"
	mode "github.com/tonistiigi/dchapes-mode"

	"github.com/forkd/forkd/core/build/plan"
)

var (
	httpSource = regexp.MustCompile(`^https?://`)
	gitSource  = regexp.MustCompile(`^(git@[^/]+:|git://|ssh://|https?://.*\.git(#.*)?$)`)
	checksum   = regexp.MustCompile(`^(sha256:[0-9a-f]{64})?$`)
)

// sourceIn returns what a pattern matches in a stage or an image, or with no name in the context.
func (s *stage) sourceIn(from, pattern string) (source plan.Source, err error) {
	if from != "" {
		source.Pattern = path.Clean("/" + pattern)
		source.Stage, err = s.file.source(from)
		return source, err
	}
	source.Files, err = s.file.context.Glob(pattern)
	return source, err
}

func (s *stage) copy(c *instructions.CopyCommand) (*plan.Copy, error) {
	return s.copyEach(c, c.SourcesAndDest, c.Chown, c.Chmod, func(pattern string) (plan.Source, error) {
		if httpSource.MatchString(pattern) {
			return plan.Source{}, errors.New("COPY takes no URL: use ADD")
		}
		return s.sourceIn(c.From, pattern)
	})
}

func (s *stage) copyOrDownload(c *instructions.AddCommand) (*plan.Copy, error) {
	return s.copyEach(c, c.SourcesAndDest, c.Chown, c.Chmod, func(pattern string) (source plan.Source, err error) {
		isDownload := httpSource.MatchString(pattern)
		switch {
		case gitSource.MatchString(pattern):
			return source, errors.New("ADD of a git repository is not supported: use RUN git clone")
		case !checksum.MatchString(c.Checksum) || (c.Checksum != "" && !isDownload):
			return source, errors.New("--checksum is for a URL, and takes sha256: and 64 hexadecimal digits")
		case isDownload:
			_, err = url.Parse(pattern)
			source = plan.Source{URL: pattern, Checksum: c.Checksum}
		default:
			source, err = s.sourceIn("", pattern)
		}
		if source.Unpack = !isDownload; c.Unpack != nil {
			source.Unpack = *c.Unpack
		}
		return source, err
	})
}

func (s *stage) copyEach(command fmt.Stringer, c instructions.SourcesAndDest, owner, chmod string, find func(pattern string) (plan.Source, error)) (*plan.Copy, error) {
	if _, err := mode.Parse(chmod); err != nil && chmod != "" {
		return nil, fmt.Errorf("--chmod=%.60s is neither an octal mode such as 755 nor one such as u+x", chmod)
	}
	copied := &plan.Copy{To: s.resolve(c.DestPath), Owner: owner, Mode: chmod}
	if last := c.DestPath[strings.LastIndex(c.DestPath, "/")+1:]; (last == "" || last == ".") && copied.To != "/" {
		copied.To += "/"
	}
	for _, pattern := range c.SourcePaths {
		source, err := find(pattern)
		// A rough plan lacks the image's variables.
		if err != nil && (s.file.in.Image != nil || s.variablesAreKnown(command.String())) {
			return nil, err
		}
		copied.Sources = append(copied.Sources, source)
	}
	for _, heredoc := range c.SourceContents {
		source, err := inline(heredoc.Path, 0o644, heredoc.Data)
		if err != nil {
			return nil, err
		}
		copied.Sources = append(copied.Sources, source)
	}
	return copied, nil
}

var variableUse = regexp.MustCompile(`\$\{?(\w+)`)

func (s *stage) variablesAreKnown(text string) bool {
	for _, use := range variableUse.FindAllStringSubmatch(text, -1) {
		if len(plan.SetEnv(s.variables, use[1], "")) > len(s.variables) {
			return false
		}
	}
	return true
}
