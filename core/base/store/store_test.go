package store

import (
	"bytes"
	"math"
	"os"
	"path/filepath"
	"strconv"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	bolt "go.etcd.io/bbolt"
	"golang.org/x/sync/errgroup"

	"github.com/forkd/forkd/core/errdefs"
)

type score struct {
	Name  string
	Value float64
}

func scoresIn(s *Store, name string) Table[score] {
	return NewTable(s, name, func(record score) string { return record.Name })
}

func openStore(t *testing.T, path string) *Store {
	t.Helper()
	s, err := Open(path)
	require.NoError(t, err)
	t.Cleanup(func() { s.Close() })
	return s
}

func storePath(t *testing.T) string { return filepath.Join(t.TempDir(), "store") }

func assertHolds(t *testing.T, table Table[score], want ...score) {
	t.Helper()
	got, err := table.All()
	require.NoError(t, err)
	assert.Equal(t, want, got)
}

func putRaw(t *testing.T, s *Store, bucket, key []byte, value string) {
	t.Helper()
	require.NoError(t, s.db.Update(func(tx *bolt.Tx) error { return tx.Bucket(bucket).Put(key, []byte(value)) }))
}

func TestRecordsOutliveTheProcessInKeyOrder(t *testing.T) {
	path := storePath(t)
	s := openStore(t, path)
	table := scoresIn(s, "scores")
	require.NoError(t, table.Put(score{"c", 1}, score{"b", 2}, score{"a", 3}))
	require.NoError(t, table.Put(score{"c", 4}))
	require.NoError(t, table.Delete("b"))
	require.NoError(t, table.Delete("never there"))
	require.NoError(t, s.Close())

	s = openStore(t, path)
	assertHolds(t, scoresIn(s, "scores"), score{"a", 3}, score{"c", 4})
	assertHolds(t, scoresIn(s, "others"))
}

func TestPutWritesAllOrNone(t *testing.T) {
	table := scoresIn(openStore(t, storePath(t)), "scores")
	require.NoError(t, table.Put(score{"a", 1}))
	for _, unstorable := range []score{{"not JSON", math.NaN()}, {"", 0}} {
		require.Error(t, table.Put(score{"a", 2}, score{"b", 2}, unstorable))
		assertHolds(t, table, score{"a", 1})
	}
}

func TestADamagedRecordIsNamed(t *testing.T) {
	s := openStore(t, storePath(t))
	table := scoresIn(s, "scores")
	require.NoError(t, table.Put(score{"a", 1}))
	putRaw(t, s, table.name, []byte("b"), "{")
	_, err := table.All()
	assert.ErrorContains(t, err, "scores/b is damaged")
}

func refusedUntouched(t *testing.T, path string) error {
	t.Helper()
	before, err := os.ReadFile(path)
	require.NoError(t, err)
	_, refusal := Open(path)
	after, err := os.ReadFile(path)
	require.NoError(t, err)
	assert.True(t, bytes.Equal(before, after), "the file was changed")
	return refusal
}

func TestANewerSchemaIsRefusedAndNotTouched(t *testing.T) {
	path := storePath(t)
	s := openStore(t, path)
	putRaw(t, s, metaBucket, schemaKey, strconv.Itoa(Schema+1))
	require.NoError(t, s.Close())
	assert.ErrorIs(t, refusedUntouched(t, path), errdefs.Unsupported)
}

func TestAForeignFileIsRefusedAndNotTouched(t *testing.T) {
	path := storePath(t)
	require.NoError(t, os.WriteFile(path, bytes.Repeat([]byte("not a store\n"), 2000), 0o600))
	assert.ErrorContains(t, refusedUntouched(t, path), path)
}

func TestTheEmptyFileOfACrashBecomesAStore(t *testing.T) {
	path := storePath(t)
	require.NoError(t, os.WriteFile(path, nil, 0o600))
	assert.NoError(t, scoresIn(openStore(t, path), "scores").Put(score{"a", 1}))
}

func TestConcurrentCallsShareATransaction(t *testing.T) {
	s := openStore(t, storePath(t))
	table := scoresIn(s, "scores")
	transactions := func() (id int) {
		require.NoError(t, s.db.View(func(tx *bolt.Tx) error { id = tx.ID(); return nil }))
		return id
	}
	before, want := transactions(), []score{{"a", 1}, {"b", 2}, {"c", 3}}
	s.mu.Lock() // as a slow sync would
	var calls errgroup.Group
	for _, record := range want {
		calls.Go(func() error { return table.Put(record) })
	}
	require.Eventually(t, func() bool {
		s.waitingMu.Lock()
		defer s.waitingMu.Unlock()
		return s.waiting != nil && len(s.waiting.writes) == len(want)
	}, time.Minute, time.Millisecond)
	s.mu.Unlock()
	require.NoError(t, calls.Wait())
	assertHolds(t, table, want...)
	assert.Equal(t, before+1, transactions())
}
