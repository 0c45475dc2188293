package mcp

import (
	"bytes"
	"cmp"
	"context"
	"errors"
	"io"
	"strings"
	"time"
	"unicode/utf8"

	"github.com/forkd/forkd/bridge/api"
	"github.com/forkd/forkd/core/base/ctxutil"
	"github.com/forkd/forkd/core/errdefs"
)

// Place is a path in a sandbox.
type Place struct {
	Target
	Path string `json:"path"`
}

type readInput struct {
	Place
	Offset int64 `json:"offset,omitempty" jsonschema:"In bytes: the next_offset of the last call"`
}

type page struct {
	Content    string `json:"content"`
	NextOffset int64  `json:"next_offset,omitempty"`
}

type writeInput struct {
	Place
	Content string `json:"content"`
}

type waitInput struct {
	Place
	Marker         string  `json:"marker"`
	TimeoutSecs    float64 `json:"timeout_secs,omitempty" jsonschema:"Default 60"`
	PollIntervalMS int     `json:"poll_interval_ms,omitempty" jsonschema:"Default 200"`
}

type waited struct {
	Found       bool   `json:"found"`
	ElapsedMS   int64  `json:"elapsed_ms"`
	LastExcerpt string `json:"last_excerpt"`
}

func (s *server) fileTools() {
	tool(s, "read_file", reads, "Read a text file, 16 KiB at a time. There is more if the reply has next_offset.", s.read)
	tool(s, "write_file", changes, "Replace or create a text file, with its directories.", func(ctx context.Context, in writeInput) (map[string]any, error) {
		return map[string]any{"path": in.Path, "bytes": len(in.Content)}, s.Daemon.Files(in.SandboxID, "").Write(ctx, in.Path, 0, strings.NewReader(in.Content))
	})
	tool(s, "list_files", reads, "List a directory.", func(ctx context.Context, in Place) ([]any, error) {
		entries, err := s.Daemon.Files(in.SandboxID, "").List(ctx, in.Path)
		return lastItems(entries, func(entry api.FileEntry) map[string]any {
			return map[string]any{"name": entry.Name, "type": entry.Type, "size": entry.Size}
		}), err
	})
	tool(s, "wait_for_text", reads, "Wait until a file holds some text, such as a server's line in its log.", s.waitForText)
}

func (s *server) read(ctx context.Context, in readInput) (page, error) {
	file, err := s.Daemon.Files(in.SandboxID, "").Open(ctx, in.Path)
	if err != nil {
		return page{}, err
	}
	defer file.Close()
	if _, err := io.CopyN(io.Discard, file, in.Offset); err != nil || in.Offset < 0 {
		return page{}, errdefs.Invalid.Errorf("the offset %d is outside the file", in.Offset)
	}
	content, err := io.ReadAll(io.LimitReader(file, maxText+1))
	if err != nil {
		return page{}, err
	}
	var next int64
	if end := maxText; len(content) > end {
		for end > maxText-utf8.UTFMax && !utf8.RuneStart(content[end]) {
			end--
		}
		content, next = content[:end], in.Offset+int64(end)
	}
	// JSON would replace other bytes in silence, and a model would write the damage back.
	if bytes.IndexByte(content, 0) >= 0 || !utf8.Valid(content) {
		return page{}, errdefs.Invalid.Errorf("%s is not UTF-8 text from byte %d on: convert it with a command, such as iconv or xxd", in.Path, in.Offset)
	}
	return page{Content: string(content), NextOffset: next}, nil
}

var errWaited = errors.New("the time is up")

func (s *server) waitForText(ctx context.Context, in waitInput) (result waited, err error) {
	if in.Marker == "" || len(in.Marker) > maxText {
		return result, errdefs.Invalid.Errorf("marker must be 1 to %d bytes", maxText)
	}
	began := time.Now()
	ctx, cancel := context.WithTimeoutCause(ctx, time.Duration(min(cmp.Or(in.TimeoutSecs, 60), 1e6)*float64(time.Second)), errWaited)
	defer cancel()
	for {
		if err = s.search(ctx, in, &result); errors.Is(err, errdefs.NotFound) {
			_, err = s.Daemon.Sandbox(ctx, in.SandboxID) // a file may still come, and a sandbox will not
		}
		if result.ElapsedMS = time.Since(began).Milliseconds(); result.Found || errors.Is(context.Cause(ctx), errWaited) {
			return result, nil
		} else if err != nil {
			return result, err
		}
		_ = ctxutil.Sleep(ctx, time.Duration(min(max(cmp.Or(in.PollIntervalMS, 200), 10), 1e6))*time.Millisecond) // the next look finds out
	}
}

// search holds only a window of the file.
func (s *server) search(ctx context.Context, in waitInput, result *waited) error {
	const excerptBytes = 256
	file, err := s.Daemon.Files(in.SandboxID, "").Open(ctx, in.Path)
	if err != nil {
		return err
	}
	defer file.Close()
	var window bytes.Buffer
	for !result.Found {
		window.Next(max(0, window.Len()-max(len(in.Marker), excerptBytes)))
		if n, err := window.ReadFrom(io.LimitReader(file, 1<<20)); n == 0 || err != nil {
			return err
		}
		seen := window.Bytes()
		if at := bytes.Index(seen, []byte(in.Marker)); at >= 0 {
			result.Found, seen = true, seen[:min(len(seen), at+len(in.Marker)+excerptBytes/4)]
		}
		result.LastExcerpt = strings.ToValidUTF8(string(seen[max(0, len(seen)-excerptBytes):]), "")
	}
	return nil
}
