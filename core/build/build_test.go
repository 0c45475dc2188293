package build

import (
	"bytes"
	"compress/gzip"
	"io"
	"os"
	"strings"
	"testing"
	"testing/synctest"
	"time"
	"unicode/utf8"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"pgregory.net/rapid"

	"github.com/forkd/forkd/core/errdefs"
	"github.com/forkd/forkd/core/image/oci/ocitest"
	"github.com/forkd/forkd/core/tenant"
)

func readAll(t *testing.T, log *Log) (all string) {
	for offset := int64(0); ; {
		text, next, err := log.Read(t.Context(), offset)
		require.NoError(t, err)
		require.True(t, utf8.ValidString(text))
		if text == "" {
			return all
		}
		all, offset = all+text, next
	}
}

func TestLogKeepsCharactersThatAreCutBetweenWrites(t *testing.T) {
	rapid.Check(t, func(r *rapid.T) {
		text, log := rapid.String().Draw(r, "text"), newLog()
		for rest := []byte(text); len(rest) > 0; {
			cut := rapid.IntRange(1, len(rest)).Draw(r, "cut")
			log.Write(rest[:cut])
			rest = rest[cut:]
		}
		log.close()
		require.Equal(r, text, readAll(t, log))
	})
}

func TestLogIsBoundedAndTellsOfWhatItDropped(t *testing.T) {
	log := newLog()
	for range 40 {
		log.Write([]byte(strings.Repeat("€", 30_000)))
	}
	log.Write([]byte("\xff\xe2"))
	log.Line("last")
	log.close()
	all := readAll(t, log)
	assert.Regexp(t, `^\n=> \d+ bytes of the log were dropped before they were read\n€`, all[:100])
	assert.True(t, strings.HasSuffix(all, "€\ufffd\ufffd\n=> last\n"))
	assert.InDelta(t, keptLog, len(all), 100)
	assert.ErrorIs(t, log.CheckOffset(4_000_000), errdefs.Invalid)
}

func TestUploads(t *testing.T) {
	dir := t.TempDir()
	uploads, err := openUploads(dir, 1<<20, nil)
	require.NoError(t, err)
	add := func(content []byte) (string, error) {
		var packed bytes.Buffer
		writer := gzip.NewWriter(&packed)
		_, _ = writer.Write(content)
		require.NoError(t, writer.Close())
		return uploads.Add(tenant.Admin, &packed, 0)
	}
	has := func(id string) bool {
		file, err := uploads.open(tenant.Admin, id)
		return err == nil && file.Close() == nil
	}
	archive := ocitest.Tar(t, ocitest.File("a", "a"))
	id, err := uploads.Add(tenant.Admin, bytes.NewReader(archive), 0)
	require.NoError(t, err)
	again, err := add(archive)
	require.NoError(t, err)
	require.Equal(t, id, again)

	uploads.settle(tenant.Admin, id)
	assert.True(t, has(id), "its second sender has not built it")
	uploads.settle(tenant.Admin, id)
	assert.False(t, has(id))

	_, err = add(archive)
	require.NoError(t, err)
	uploads.expire(time.Now())
	assert.True(t, has(id))
	uploads.expire(time.Now().Add(2 * uploadLifetime))

	_, err = add(make([]byte, 2<<20))
	assert.ErrorIs(t, err, errdefs.TooLarge)
	_, err = add(archive[:100])
	assert.ErrorIs(t, err, errdefs.Invalid)
	left, err := os.ReadDir(dir)
	require.NoError(t, err)
	assert.Empty(t, left)
}

func TestALongStepShowsProgress(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		log := newLog()
		stop := log.reportProgress()
		log.Line("quiet")
		_, err := log.counting(io.Discard).Write(make([]byte, 3<<20))
		require.NoError(t, err)
		time.Sleep(21 * time.Second)
		log.Line("talkative")
		for range 3 {
			time.Sleep(9 * time.Second)
			log.Write([]byte("."))
		}
		stop()
		log.close()
		require.Equal(t, "=> quiet\n=> still at it after 10s, 3 MiB so far\n=> still at it after 20s, 3 MiB so far\n=> talkative\n...", readAll(t, log))
	})
}
