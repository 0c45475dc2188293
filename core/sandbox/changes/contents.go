package changes

import (
	"bytes"
	"context"
	"crypto/sha256"
	"io"
	"strings"

	"github.com/forkd/forkd/core/errdefs"
	"github.com/forkd/forkd/core/guest"
	"github.com/forkd/forkd/core/guest/wire"
)

// The largest file that gets a patch or is merged by line, and the most that one call reads of such files.
const maxFileBytes, maxReadBytes = 4 << 20, 32 << 20

// isBinary is git's rule.
func isBinary(content string) bool {
	return strings.Contains(content[:min(len(content), 8000)], "\x00")
}

// fetch copies files to the writers that each gives, and fails unless they are as they were described.
func fetch(ctx context.Context, side guest.Tree, files []entry, each func(entry) io.Writer) error {
	if len(files) == 0 {
		return nil
	}
	op := &wire.FileOp{Action: wire.FileAction_FILE_ACTION_CONTENTS}
	for _, file := range files {
		op.Names = append(op.Names, file.GetName())
	}
	contents, stop := produce(ctx, func(ctx context.Context, output io.Writer) error { return side(ctx, op, nil, output) })
	defer stop()
	for _, file := range files {
		hash := sha256.New()
		if _, err := io.Copy(io.MultiWriter(hash, each(file)), io.LimitReader(contents, file.GetSize())); err != nil {
			return err
		} else if !bytes.Equal(hash.Sum(nil), file.GetDigest()) {
			return errdefs.Conflict.Errorf("%.300q changed while it was being read: try again, or exclude it", file.GetName())
		}
	}
	return nil
}

// produce gives what write writes as a stream, which ends with its error. stop ends it, and waits for that.
func produce(ctx context.Context, write func(context.Context, io.Writer) error) (stream io.Reader, stop func()) {
	ctx, cancel := context.WithCancel(ctx)
	reader, writer := io.Pipe()
	done := make(chan struct{})
	go func() {
		defer close(done)
		writer.CloseWithError(write(ctx, writer))
	}()
	// A reader that is blocked must not outlast the call either.
	context.AfterFunc(ctx, func() { writer.CloseWithError(context.Cause(ctx)) })
	return reader, func() { cancel(); <-done }
}

// load returns the content of each name that a side has: a file's, or the target of a link.
func load(ctx context.Context, side guest.Tree, known entries, names []string) (map[string]string, error) {
	var files []entry
	texts, loaded := map[string]string{}, map[string]*strings.Builder{}
	for _, name := range names {
		if texts[name] = string(known[name].GetTarget()); isFile(known[name]) {
			files = append(files, known[name])
		}
	}
	err := fetch(ctx, side, files, func(file entry) io.Writer {
		loaded[string(file.GetName())] = &strings.Builder{}
		return loaded[string(file.GetName())]
	})
	for name, content := range loaded {
		texts[name] = content.String()
	}
	return texts, err
}

// sizeOf is what reading the versions of a file takes, and false if one is too large for that.
func sizeOf(versions ...entry) (total int64, small bool) {
	for _, version := range versions {
		if isFile(version) && version.GetSize() > maxFileBytes {
			return 0, false
		} else if isFile(version) {
			total += version.GetSize()
		}
	}
	return total, true
}
