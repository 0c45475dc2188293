package build

import (
	"archive/tar"
	"bufio"
	"crypto/sha256"
	"errors"
	"fmt"
	"io"
	"io/fs"
	"maps"
	"os"
	"path/filepath"
	"strings"
	"sync"
	"time"

	"github.com/forkd/forkd/core/base/tarutil"
	"github.com/forkd/forkd/core/errdefs"
	"github.com/forkd/forkd/core/image"
	"github.com/forkd/forkd/core/image/oci"
	"github.com/forkd/forkd/core/tenant"
)

// An upload outlasts its last use by the first of these, or with a name by the second.
const uploadLifetime, namedLifetime = time.Hour, 24 * time.Hour

// Uploads are the tar files that clients send for their builds, named by owner and content. None outlasts the daemon.
type Uploads struct {
	dir     string
	limit   int64
	tenants *tenant.Registry

	mu sync.Mutex
	// files is filed by path.
	files map[string]*upload
	// names has the ids of those that were given a name, by owner and name.
	names map[[2]string]string
}

type upload struct {
	owner string
	bytes int64
	used  time.Time
	// senders counts how often it was sent, less the images that were made of it.
	senders int
	// isNamed makes it last longer.
	isNamed bool
}

func openUploads(dir string, limit int64, tenants *tenant.Registry) (*Uploads, error) {
	return &Uploads{dir: dir, limit: limit, tenants: tenants, files: map[string]*upload{}, names: map[[2]string]string{}}, os.RemoveAll(dir)
}

func (u *Uploads) path(owner, id string) string {
	return filepath.Join(u.dir, strings.TrimPrefix(id, "sha256:")+owner)
}

// charger counts what is written against its owner's disk quota.
type charger struct {
	tenants *tenant.Registry
	owner   string
	bytes   int64
}

func (c *charger) Write(p []byte) (int, error) {
	if err := c.tenants.ChargeDisk(c.owner, int64(len(p))); err != nil {
		return 0, err
	}
	c.bytes += int64(len(p))
	return len(p), nil
}

// Add stores a tar, which may come compressed, and returns its id. declared is the stream's length, if it is known.
func (u *Uploads) Add(owner string, stream io.Reader, declared int64) (id string, err error) {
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
	charged := &charger{tenants: u.tenants, owner: owner}
	defer func() { u.tenants.CountDisk(owner, -charged.bytes) }()
	hash, bounded := sha256.New(), &io.LimitedReader{N: u.limit + 1}
	if bounded.R, err = oci.Decompress(stream); err == nil {
		err = readTar(bufio.NewReaderSize(io.TeeReader(bounded, io.MultiWriter(charged, file, hash)), 1<<20))
	}
	switch err = errors.Join(err, file.Close()); {
	case bounded.N == 0:
		return "", tooLarge
	case errors.As(err, new(*fs.PathError)), errors.Is(err, errdefs.OverQuota): // not the file's fault
		return "", err
	case err != nil:
		return "", errdefs.Invalid.Errorf("the upload is not a whole tar file, plain or compressed with gzip or zstd: %w", err)
	case bounded.N > u.limit:
		return "", errdefs.Invalid.Errorf("the upload is empty: send a tar file as the body")
	}
	id = fmt.Sprintf("sha256:%x", hash.Sum(nil))
	return id, u.install(file.Name(), u.path(owner, id), charged)
}

// readTar reads all of a stream, and fails if it is no tar.
func readTar(stream io.Reader) error {
	err := tarutil.Each(stream, func(*tar.Header, io.Reader) error { return nil })
	if err == nil {
		_, err = io.Copy(io.Discard, stream)
	}
	return err
}

// install takes over the charge, if the content is new.
func (u *Uploads) install(staged, path string, charged *charger) error {
	u.mu.Lock()
	defer u.mu.Unlock()
	if u.files[path] == nil {
		if err := os.Rename(staged, path); err != nil {
			return err
		}
		u.files[path], charged.bytes = &upload{owner: charged.owner, bytes: charged.bytes}, 0
	}
	u.files[path].used = time.Now()
	u.files[path].senders++
	return nil
}

func (u *Uploads) open(owner, id string) (*os.File, error) {
	if err := image.Digest(id).Validate(); err != nil {
		return nil, fmt.Errorf("upload: %w", err)
	}
	u.mu.Lock()
	defer u.mu.Unlock()
	path := u.path(owner, id)
	if u.files[path] == nil {
		return nil, errdefs.NotFound.Errorf("upload %s not found: send it again. One lasts an hour, and an image only until it is built", id)
	}
	u.files[path].used = time.Now()
	return os.Open(path)
}

// Name lets an upload be found by a name, in place of the one that had it.
func (u *Uploads) Name(owner, name, id string) {
	u.mu.Lock()
	previous := u.names[[2]string{owner, name}]
	if found := u.files[u.path(owner, id)]; found != nil {
		u.names[[2]string{owner, name}], found.isNamed = id, true
	}
	u.mu.Unlock()
	u.settle(owner, previous)
}

// Named returns the id of the upload that has a name, or nothing.
func (u *Uploads) Named(owner, name string) string {
	u.mu.Lock()
	defer u.mu.Unlock()
	id := u.names[[2]string{owner, name}]
	if found := u.files[u.path(owner, id)]; found != nil {
		found.used = time.Now()
		return id
	}
	return ""
}

// settle says that a sender is done with some, such as an image that has been built. After the last, one is not kept.
func (u *Uploads) settle(owner string, ids ...string) {
	u.mu.Lock()
	defer u.mu.Unlock()
	for _, id := range ids {
		if found := u.files[u.path(owner, id)]; found != nil {
			if found.senders--; found.senders == 0 {
				u.remove(u.path(owner, id))
			}
		}
	}
}

func (u *Uploads) expire(now time.Time) {
	u.removeWhere(func(found *upload) bool {
		return now.Sub(found.used) > namedLifetime || (!found.isNamed && now.Sub(found.used) > uploadLifetime)
	})
}

func (u *Uploads) removeWhere(match func(*upload) bool) {
	u.mu.Lock()
	defer u.mu.Unlock()
	for path, found := range u.files {
		if match(found) {
			u.remove(path)
		}
	}
	maps.DeleteFunc(u.names, func(key [2]string, id string) bool { return u.files[u.path(key[0], id)] == nil })
}

// remove leaves what it cannot erase to the next start.
func (u *Uploads) remove(path string) {
	u.tenants.CountDisk(u.files[path].owner, -u.files[path].bytes)
	delete(u.files, path)
	_ = os.Remove(path)
}
