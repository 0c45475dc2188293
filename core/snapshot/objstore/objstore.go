// Package objstore keeps objects by their hash, in a bucket of S3 or a repository of an OCI registry.
package objstore

import (
	"context"
	"crypto/sha256"
	"encoding/hex"
	"errors"
	"io"
	"net/http"
	"regexp"
	"strings"

	"github.com/forkd/forkd/core/errdefs"
)

// MaxObject is the size of the largest.
const MaxObject = 64 << 20

// Object names some bytes.
type Object struct {
	SHA256 string `json:"sha256"`
	Size   int64  `json:"size"`
}

// ObjectOf names data.
func ObjectOf(data []byte) Object {
	sum := sha256.Sum256(data)
	return Object{hex.EncodeToString(sum[:]), int64(len(data))}
}

var hashShape = regexp.MustCompile(`^[0-9a-f]{64}$`)

// Check refuses a name that a store has made up.
func (o Object) Check() error {
	if !hashShape.MatchString(o.SHA256) || o.Size <= 0 || o.Size > MaxObject {
		return errdefs.Invalid.Errorf("%.80q with %d bytes cannot be an object", o.SHA256, o.Size)
	}
	return nil
}

// backend makes one attempt at each call. A failure that another may fix is Unavailable.
type backend interface {
	has(ctx context.Context, o Object) (bool, error)
	put(ctx context.Context, o Object, data []byte) error
	get(ctx context.Context, o Object, offset, length int64) ([]byte, error)
	publish(ctx context.Context, root Object, needed []Object) error
	resolve(ctx context.Context) (Object, error)
	named(name string) backend
	names(ctx context.Context) ([]string, error)
	unpublish(ctx context.Context) error
}

// Store is the objects beside one name.
type Store struct {
	URL     string
	backend backend
}

// Open takes s3://BUCKET/PATH/NAME or oci://REGISTRY/REPOSITORY:TAG. It sends nothing yet.
func Open(url string, access Access) (s *Store, err error) {
	s = &Store{URL: url}
	switch scheme, rest, _ := strings.Cut(url, "://"); {
	case strings.Contains(strings.SplitN(rest, "/", 2)[0], "@"):
		return nil, errdefs.Invalid.Errorf("a store's URL takes no credentials")
	case scheme == "s3":
		s.backend, err = openBucket(rest, access)
	case scheme == "oci":
		s.backend, err = openRepository(rest, access)
	default:
		err = errdefs.Invalid.Errorf("the URL must be like s3://bucket/path/name or oci://registry/repository:tag")
	}
	return s, err
}

// ErrDamaged is wrapped by the error for an object that is missing, or is not what its name says.
var ErrDamaged = errors.New("pushing it again with verify fixes that")

func damaged(o Object, how string) error {
	return errdefs.Conflict.Errorf("the chunk %s %s; %w", o.SHA256, how, ErrDamaged)
}

// Has reports whether the store has an object of that name and size.
func (s *Store) Has(ctx context.Context, o Object) (bool, error) {
	return retry(ctx, s, func(ctx context.Context) (bool, error) { return s.backend.has(ctx, o) })
}

// Put stores data, in the place of anything under its name.
func (s *Store) Put(ctx context.Context, data []byte) (Object, error) {
	o := ObjectOf(data)
	if o.Size > MaxObject {
		return o, errdefs.TooLarge.Errorf("an object of %d bytes is over the limit of %d", o.Size, MaxObject)
	}
	return retry(ctx, s, func(ctx context.Context) (Object, error) { return o, s.backend.put(ctx, o, data) })
}

// Get returns a whole object that has its hash.
func (s *Store) Get(ctx context.Context, o Object) ([]byte, error) {
	return s.GetPart(ctx, o, 0, o.Size, func(data []byte) bool { return ObjectOf(data) == o })
}

// GetPart returns a range that isSound has accepted.
func (s *Store) GetPart(ctx context.Context, o Object, offset, length int64, isSound func([]byte) bool) ([]byte, error) {
	if err := o.Check(); err != nil {
		return nil, err
	}
	return retry(ctx, s, func(ctx context.Context) ([]byte, error) {
		data, err := s.backend.get(ctx, o, offset, length)
		if errors.Is(err, errdefs.NotFound) {
			return nil, damaged(o, "is missing")
		} else if errors.Is(err, errRange) || (err == nil && (int64(len(data)) != length || !isSound(data))) {
			return nil, damaged(o, "does not match its hash")
		}
		return data, err
	})
}

// Publish runs send, and points the URL's name at the root that it returns. A registry is also told what that needs, so that it keeps them.
// send gets the id of the store's last collection, and runs again if another has overlapped it.
func (s *Store) Publish(ctx context.Context, send func(collection string) (root Object, needed []Object, err error)) (Object, error) {
	for {
		before, err := s.awaitCollection(ctx)
		if err != nil {
			return Object{}, err
		}
		root, needed, err := send(before.ID)
		if err != nil {
			return root, err
		}
		// Asked before, so that the name keeps what it had, and afterwards, since a collection may have just missed it.
		now, err := s.lastCollection(ctx)
		if err == nil && now == before {
			if err = s.do(ctx, func(ctx context.Context) error { return s.backend.publish(ctx, root, needed) }); err == nil {
				now, err = s.lastCollection(ctx)
			}
		}
		if err != nil || now == before {
			return root, err
		}
	}
}

// Resolve returns what was published under the URL's name.
func (s *Store) Resolve(ctx context.Context) (Object, error) { return retry(ctx, s, s.backend.resolve) }

var errRange = errors.New("the object is too short")

// ErrRefused is wrapped by the error for credentials that a store does not take.
var ErrRefused = errors.New("the credentials are wrong or missing, or do not allow this")

// classify goes by a reply's status, which is 0 if there was none.
func classify(status int, err error) error {
	switch {
	case err == nil:
		return nil
	case status == http.StatusUnauthorized || status == http.StatusForbidden:
		return errdefs.Invalid.Errorf("the store refused access (%d): %w: %.300s", status, ErrRefused, err)
	case status == http.StatusNotFound:
		return errdefs.NotFound.Errorf("the store has nothing of that name: %.300s", err)
	case status == http.StatusRequestedRangeNotSatisfiable:
		return errRange
	case status == http.StatusTooManyRequests || status == http.StatusRequestTimeout || status >= http.StatusInternalServerError:
		return errdefs.Unavailable.Errorf("the store is throttling or failing (%d): %.300s", status, err)
	case status >= http.StatusMultipleChoices:
		return errdefs.Invalid.Errorf("the store refused (%d): %.300s", status, err)
	}
	return errdefs.Unavailable.Errorf("the store does not answer: %.300s", err)
}

func readUpTo(body io.Reader, length int64) ([]byte, error) {
	data, err := io.ReadAll(io.LimitReader(body, length))
	return data, classify(0, err)
}
