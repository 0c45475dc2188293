// Package store keeps the daemon's records in one transactional file.
package store

import (
	"cmp"
	"encoding/json"
	"errors"
	"fmt"
	"strconv"
	"sync"
	"time"

	bolt "go.etcd.io/bbolt"

	"github.com/forkd/forkd/core/errdefs"
)

// Schema is the newest version of the store's layout.
const Schema = 1

var metaBucket, schemaKey = []byte("meta"), []byte("schema")

// Store is an open store.
type Store struct {
	db *bolt.DB

	// waiting has the writes that have come while a transaction was being synced.
	waitingMu sync.Mutex
	waiting   *group

	mu sync.Mutex
	// undo takes back the transactions that failed.
	undo []write
}

// Open opens or creates the store. One of a newer schema is refused and not touched.
func Open(path string) (*Store, error) {
	db, err := bolt.Open(path, 0o600, &bolt.Options{Timeout: time.Second})
	if err != nil {
		return nil, fmt.Errorf("opening the store %s: %w", path, err)
	}
	err = db.Update(func(tx *bolt.Tx) error {
		meta, err := tx.CreateBucketIfNotExists(metaBucket)
		if err != nil {
			return err
		}
		if found := meta.Get(schemaKey); found != nil && string(found) != strconv.Itoa(Schema) {
			return errdefs.Unsupported.Errorf("the store %s has schema %s and this forkd reads %d: upgrade forkd", path, found, Schema)
		}
		return meta.Put(schemaKey, []byte(strconv.Itoa(Schema)))
	})
	if err != nil {
		db.Close()
		return nil, err
	}
	return &Store{db: db}, nil
}

// Check walks the file's pages, and returns the first fault.
func (s *Store) Check() error {
	return s.db.View(func(tx *bolt.Tx) (first error) {
		for fault := range tx.Check() {
			first = cmp.Or(first, fmt.Errorf("the store %s is damaged: %w", s.db.Path(), fault))
		}
		return first
	})
}

// Close closes the store.
func (s *Store) Close() error { return errors.Join(s.commit(), s.db.Close()) }

// Table holds records of one type as JSON. Each call is atomic and durable.
type Table[Record any] struct {
	store *Store
	name  []byte
	key   func(Record) string
}

// NewTable returns the named table, whose records are filed under key.
func NewTable[Record any](store *Store, name string, key func(Record) string) Table[Record] {
	return Table[Record]{store: store, name: []byte(name), key: key}
}

// Put writes all the records or none.
func (t Table[Record]) Put(records ...Record) error {
	writes := make([]write, len(records))
	for i, record := range records {
		value, err := json.Marshal(record)
		if err != nil {
			return err
		}
		writes[i] = write{t.name, []byte(t.key(record)), value}
	}
	return t.store.commit(writes...)
}

// Delete removes a record. A missing one is no error.
func (t Table[Record]) Delete(key string) error {
	return t.store.commit(write{table: t.name, key: []byte(key)})
}

// All returns the records in the order of their keys.
func (t Table[Record]) All() (records []Record, err error) {
	err = t.store.db.View(func(tx *bolt.Tx) error {
		bucket := tx.Bucket(t.name)
		if bucket == nil {
			return nil
		}
		return bucket.ForEach(func(key, value []byte) error {
			var record Record
			if err := json.Unmarshal(value, &record); err != nil {
				return fmt.Errorf("the record %s/%s is damaged: %w", t.name, key, err)
			}
			records = append(records, record)
			return nil
		})
	})
	return records, err
}
