package store

import (
	"bytes"
	"errors"
	"log/slog"
	"slices"
	"time"

	bolt "go.etcd.io/bbolt"
	bolterrors "go.etcd.io/bbolt/errors"
)

// undoDelay is the time between tries at taking a transaction back.
const undoDelay = time.Second

// write deletes the key if it has no value.
type write struct{ table, key, value []byte }

// group is the writes of several calls, which share one transaction and its outcome.
type group struct {
	writes []write
	done   chan struct{}
	err    error
}

// commit lets concurrent calls share their syncs.
func (s *Store) commit(writes ...write) error {
	s.waitingMu.Lock()
	leads := s.waiting == nil
	if leads {
		s.waiting = &group{done: make(chan struct{})}
	}
	joined := s.waiting
	joined.writes = append(joined.writes, writes...)
	s.waitingMu.Unlock()
	if leads {
		s.mu.Lock()
		defer s.mu.Unlock()
		s.waitingMu.Lock()
		s.waiting = nil
		s.waitingMu.Unlock()
		joined.err = s.transact(joined.writes)
		close(joined.done)
	}
	<-joined.done
	return joined.err
}

// transact needs the lock. It takes a transaction back if it fails. One whose last sync failed is in the file all
// the same, and its caller goes on to erase what it names. With no writes it only catches up on that.
func (s *Store) transact(writes []write) error {
	defer func(began time.Time) {
		slog.Debug("store transaction", "records", len(writes), "took", time.Since(began))
	}(time.Now())
	behind := len(s.undo) > 0
	err := s.apply(writes)
	if err != nil && !behind && s.apply(nil) != nil {
		go s.catchUp()
	}
	return err
}

func (s *Store) catchUp() {
	for err := s.commit(); err != nil && !errors.Is(err, bolterrors.ErrDatabaseNotOpen); err = s.commit() {
		time.Sleep(undoDelay)
	}
}

// apply needs the lock.
func (s *Store) apply(writes []write) error {
	if len(writes)+len(s.undo) == 0 {
		return nil
	}
	var before []write
	err := s.db.Update(func(tx *bolt.Tx) error {
		var replaced []write
		for _, w := range slices.Concat(s.undo, writes) {
			old, err := w.swap(tx)
			if err != nil {
				return err
			}
			replaced = append(replaced, old)
		}
		before = replaced[len(s.undo):]
		return nil
	})
	if slices.Reverse(before); err == nil {
		s.undo = nil
	} else {
		s.undo = append(s.undo, before...)
	}
	return err
}

// swap returns the write that undoes this one.
func (w write) swap(tx *bolt.Tx) (write, error) {
	bucket, err := tx.CreateBucketIfNotExists(w.table)
	if err != nil {
		return w, err
	}
	old := write{w.table, w.key, bytes.Clone(bucket.Get(w.key))}
	if w.value == nil {
		return old, bucket.Delete(w.key)
	}
	return old, bucket.Put(w.key, w.value)
}
