package build

import (
	"archive/tar"
	"bufio"
	"crypto/sha256"
	"errors"
	"fmt"
	"io"
	"io/fs"
	"os"
	"path/filepath"
	"strings"
	"sync"
	"time"

	"github.com/forkd/forkd/core/errdefs"
	"github.com/forkd/forkd/core/image"
	"github.com/forkd/forkd/core/oci"
)

// uploadLifetime is how long an upload outlasts its last use.
const uploadLifetime = time.Hour

// Uploads are the tar files that clients send for their builds, named by content. None outlasts the daemon.
type Uploads struct {
	dir   string
	limit int64

	mu    sync.Mutex
	files map[string]*upload
}

type upload struct {
	used time.Time
	// senders counts how often it was sent, less the images that were made of it.
	senders int
}

func openUploads(dir string, limit int64) (*Uploads, error) {
	return &Uploads{dir: dir, limit: limit, files: map[string]*upload{}}, os.RemoveAll(dir)
}

func (u *Uploads) path(id string) string {
	return filepath.Join(u.dir, strings.TrimPrefix(id, "sha256:"))
}

// Add stores a tar, which may come compressed, and returns its id. declared is the stream's length, if it is known.
func (u *Uploads) Add(stream io.Reader, declared int64) (id string, err error) {
	tooLarge := errdefs.TooLarge.Errorf("the upload is over the limit of %d bytes (limits.upload_bytes)", u.limit)
	if declared > u.limit {
		return "", tooLarge
	}
	if err := os.MkdirAll(u.dir, 0o700); err != nil {
		return "", err
	}
	file, err := os.CreateTemp(u.dir, ".partial-*")
	if err != nil {
		return "", err
	}
	defer os.Remove(file.Name())
	hash, bounded := sha256.New(), &io.LimitedReader{N: u.limit + 1}
	if bounded.R, err = oci.Decompress(stream); err == nil {
		err = readTar(bufio.NewReaderSize(io.TeeReader(bounded, io.MultiWriter(file, hash)), 1<<20))
	}
	switch err = errors.Join(err, file.Close()); {
	case bounded.N == 0:
		return "", tooLarge
	case errors.As(err, new(*fs.PathError)): // the host's trouble
		return "", err
	case err != nil:
		return "", errdefs.Invalid.Errorf("the upload is not a whole tar file, plain or compressed with gzip or zstd: %w", err)
	case bounded.N > u.limit:
		return "", errdefs.Invalid.Errorf("the upload is empty: send a tar file as the body")
	}
	id = fmt.Sprintf("sha256:%x", hash.Sum(nil))
	return id, u.install(file.Name(), id)
}

// readTar reads all of a stream, and fails if it is no tar.
func readTar(stream io.Reader) error {
	for members := tar.NewReader(stream); ; {
		if _, err := members.Next(); errors.Is(err, io.EOF) {
			_, err = io.Copy(io.Discard, stream)
			return err
		} else if err != nil {
			return err
		}
	}
}

func (u *Uploads) install(staged, id string) error {
	u.mu.Lock()
	defer u.mu.Unlock()
	if u.files[id] == nil {
		if err := os.Rename(staged, u.path(id)); err != nil {
			return err
		}
		u.files[id] = &upload{}
	}
	u.files[id].used = time.Now()
	u.files[id].senders++
	return nil
}

func (u *Uploads) open(id string) (*os.File, error) {
	if err := image.Digest(id).Validate(); err != nil {
		return nil, fmt.Errorf("upload: %w", err)
	}
	u.mu.Lock()
	defer u.mu.Unlock()
	if u.files[id] == nil {
		return nil, errdefs.NotFound.Errorf("upload %s not found: send it again. One lasts an hour, and an image only until it is built", id)
	}
	u.files[id].used = time.Now()
	return os.Open(u.path(id))
}

// settle says that a sender's image has been built. After the last, its layers are not kept a second time.
func (u *Uploads) settle(id string) {
	u.mu.Lock()
	defer u.mu.Unlock()
	if found := u.files[id]; found != nil {
		if found.senders--; found.senders == 0 {
			u.remove(id)
		}
	}
}

func (u *Uploads) expire(now time.Time) {
	u.mu.Lock()
	defer u.mu.Unlock()
	for id, found := range u.files {
		if now.Sub(found.used) > uploadLifetime {
			u.remove(id)
		}
	}
}

// remove leaves what it cannot erase to the next start.
func (u *Uploads) remove(id string) {
	delete(u.files, id)
	_ = os.Remove(u.path(id))
}
