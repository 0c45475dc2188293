package fsutil

import (
	"context"
	"crypto/sha256"
	"encoding/hex"
	"io"
	"os"
	"strings"

	"github.com/forkd/forkd/core/errdefs"
)

// CheckFormat refuses stored data of another format than the one that this program knows.
// A newer format may have changed any other field, so call it before reporting an error in one.
func CheckFormat(subject string, found, known int) error {
	if found != known {
		return errdefs.Unsupported.Errorf("%s has format %d and this forkd reads %d: upgrade forkd", subject, found, known)
	}
	return nil
}

// HashFile returns a file's SHA-256 in hexadecimal.
func HashFile(ctx context.Context, path string) (string, error) {
	hash := sha256.New()
	err := CopyFile(ctx, hash, path)
	return hex.EncodeToString(hash.Sum(nil)), err
}

// CopyFile writes all of a file to w.
func CopyFile(ctx context.Context, w io.Writer, path string) error {
	file, err := os.Open(path)
	if err != nil {
		return err
	}
	defer file.Close()
	_, err = io.CopyBuffer(w, Cancellable(ctx, file), make([]byte, 1<<20))
	return err
}

// Cancellable makes a long copy from source stop when ctx ends.
func Cancellable(ctx context.Context, source io.Reader) io.Reader { return cancellable{ctx, source} }

type cancellable struct {
	ctx    context.Context
	source io.Reader
}

func (r cancellable) Read(p []byte) (int, error) {
	if err := r.ctx.Err(); err != nil {
		return 0, err
	}
	return r.source.Read(p)
}

// Text returns a small file, such as one in /proc, without the space around it. It is empty if it cannot be read.
func Text(path string) string {
	content, _ := os.ReadFile(path)
	return strings.TrimSpace(string(content))
}
