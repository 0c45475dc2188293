package objstore

import (
	"cmp"
	"context"
	"encoding/json"
	"errors"
	"path"
	"strings"
	"time"

	"github.com/minio/minio-go/v7"

	"github.com/forkd/forkd/core/base/ctxutil"
	"github.com/forkd/forkd/core/base/ident"
	"github.com/forkd/forkd/core/errdefs"
)

// A push counts on the objects that it finds in a bucket, and a collection removes those that no name needs yet.
// So a collection announces itself in a record before it looks at the names. A push reads that record before it
// starts and after it has published, and does its work again if the record has changed.
// A registry needs none of this, since it refuses a manifest whose blobs are gone.

const (
	// A collection rewrites its record at each beat. It gives up if that has failed for giveUpAfter, and others take it for dead after deadAfter.
	beat, giveUpAfter, deadAfter = 5 * time.Second, 20 * time.Second, time.Minute
	// settle lets a collection see whether another has announced itself at the same moment.
	settle       = 2 * time.Second
	pollInterval = 500 * time.Millisecond
)

// collection is the record of a bucket's last one.
type collection struct {
	ID      string `json:"id"`
	Running bool   `json:"running,omitempty"`
	Beats   int    `json:"beats,omitempty"`
}

// recordKey is among the chunks, which every policy that allows a push covers.
func (b *bucket) recordKey() string { return path.Join(b.directory, "chunks", "collection") }

// OpenPath takes s3://BUCKET/PATH or oci://REGISTRY/REPOSITORY, and returns a store for the calls that are about all its names.
func OpenPath(url string, access Access) (*Store, error) {
	named := strings.TrimRight(url, "/")
	if strings.HasPrefix(url, "s3://") {
		named += "/any"
	}
	s, err := Open(named, access)
	if err == nil {
		s.URL = url
	}
	return s, err
}

// Named returns the same store under another name.
func (s *Store) Named(name string) *Store { return &Store{URL: s.URL, backend: s.backend.named(name)} }

// Names lists all that are published.
func (s *Store) Names(ctx context.Context) ([]string, error) { return retry(ctx, s, s.backend.names) }

// Unpublish removes the URL's name, if it is there.
func (s *Store) Unpublish(ctx context.Context) error {
	if err := s.do(ctx, s.backend.unpublish); !errors.Is(err, errdefs.NotFound) {
		return err
	}
	return nil
}

// IsRegistry reports whether the store keeps and removes the objects by itself, according to its names.
func (s *Store) IsRegistry() bool {
	_, isRegistry := s.backend.(*repository)
	return isRegistry
}

// Objects lists those of a bucket.
func (s *Store) Objects(ctx context.Context) (objects []Object, err error) {
	b, isBucket := s.backend.(*bucket)
	if !isBucket {
		return nil, nil
	}
	sizes, err := b.list(ctx, "chunks") // in one attempt, since it takes as long as the bucket is large
	for name, size := range sizes {
		if hashShape.MatchString(name) {
			objects = append(objects, Object{name, size})
		}
	}
	return objects, err
}

// Remove deletes one of Objects. Call it within Collecting.
func (s *Store) Remove(ctx context.Context, o Object) error {
	b := s.backend.(*bucket)
	return s.do(ctx, func(ctx context.Context) error { return b.remove(ctx, b.keyOf(o)) })
}

// lastCollection is zero if there has been none.
func (s *Store) lastCollection(ctx context.Context) (last collection, err error) {
	b, isBucket := s.backend.(*bucket)
	if !isBucket {
		return last, nil
	}
	encoded, err := retry(ctx, s, func(ctx context.Context) ([]byte, error) {
		return b.read(ctx, b.recordKey(), minio.GetObjectOptions{}, maxPointer)
	})
	// S3 refuses to say that a key is missing to one who may not list the bucket.
	if errors.Is(err, errdefs.NotFound) || errors.Is(err, ErrRefused) {
		return last, nil
	} else if err == nil && json.Unmarshal(encoded, &last) != nil {
		err = errdefs.Invalid.Errorf("%s was not written by forkd", b.recordKey())
	}
	return last, err
}

func (s *Store) record(ctx context.Context, c collection) error {
	b := s.backend.(*bucket)
	encoded, _ := json.Marshal(c)
	return s.do(ctx, func(ctx context.Context) error { return b.write(ctx, b.recordKey(), encoded) })
}

// awaitCollection returns the record once no collection is running.
func (s *Store) awaitCollection(ctx context.Context) (collection, error) {
	var seen collection
	for changed := time.Now(); ; {
		now, err := s.lastCollection(ctx)
		switch {
		case err != nil || !now.Running:
			return now, err
		case now != seen:
			seen, changed = now, time.Now()
		case time.Since(changed) > deadAfter:
			err = s.record(ctx, collection{ID: ident.New("gc")})
		}
		if err := errors.Join(err, ctxutil.Sleep(ctx, pollInterval)); err != nil {
			return now, err
		}
	}
}

// Collecting runs work while pushes wait. Its context ends if they might not.
func (s *Store) Collecting(ctx context.Context, work func(context.Context) error) error {
	if s.IsRegistry() {
		return work(ctx)
	} else if _, err := s.awaitCollection(ctx); err != nil {
		return err
	}
	own := collection{ID: ident.New("gc"), Running: true}
	working, stop := context.WithCancelCause(ctx)
	defer stop(nil)
	lapse := time.AfterFunc(giveUpAfter, func() { stop(errdefs.Unavailable.Errorf("%s: the collection could not renew its record", s.URL)) })
	defer lapse.Stop()
	if err := errors.Join(s.record(working, own), ctxutil.Sleep(working, settle), s.confirm(working, own)); err != nil {
		return err
	}
	done := make(chan error, 1)
	go func() { done <- work(working) }()
	for beats := time.Tick(beat); ; {
		select {
		case err := <-done:
			if err = cmp.Or(err, s.confirm(ctx, own)); err != nil {
				return err // the record is left to lapse, since a removal that was cut short may still arrive
			}
			return s.record(ctx, collection{ID: own.ID})
		case <-beats:
			own.Beats++
			if err := s.confirm(working, own); err != nil {
				stop(err)
			} else if s.record(working, own) == nil {
				lapse.Reset(giveUpAfter)
			}
		}
	}
}

func (s *Store) confirm(ctx context.Context, own collection) error {
	now, err := s.lastCollection(ctx)
	if err == nil && now.ID != own.ID {
		return errdefs.Conflict.Errorf("%s: another collection is running", s.URL)
	}
	return err
}
