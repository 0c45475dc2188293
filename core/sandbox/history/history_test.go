package history

import (
	"fmt"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"testing"
	"time"
	"unicode/utf8"

	"github.com/stretchr/testify/require"

	"github.com/forkd/forkd/core/errdefs"
)

func newLog(t testing.TB) *Log { return At(filepath.Join(t.TempDir(), "history", "sb-1")) }

func step(l *Log, entry Entry) int {
	entry.Index = l.Reserve()
	l.Begin(entry)
	l.End(entry.Index, Outcome{ExitCode: new(0)})
	return entry.Index
}

func timeline(t *testing.T, l *Log) Timeline {
	all, err := l.Read()
	require.NoError(t, err)
	return all
}

func texts(entries []*Entry) (all []string) {
	for _, entry := range entries {
		all = append(all, entry.Text)
	}
	return all
}

func TestGoingOnAfterARewindMakesATree(t *testing.T) {
	l := newLog(t)
	first := step(l, Entry{Text: "a"})
	l.Mark("saved", l.Tip())
	step(l, Entry{Text: "b", Checkpoint: "before-b", Job: 7})
	l.Rewind(timeline(t, l).TipAt("before-b"))
	l = At(l.path)
	require.Equal(t, 3, step(l, Entry{Text: "c"}))

	all := timeline(t, l)
	require.Equal(t, []string{"c", "a"}, texts(all.Line()))
	require.True(t, all.Find(2).Undone)
	require.Equal(t, []string{"saved"}, all.Find(first).Branches)
	require.Equal(t, []int{first, 0}, []int{all.TipAt("saved"), all.TipAt("python")})
	index, ended := l.Recent(7)
	require.Equal(t, []any{2, true}, []any{index, ended})
}

func TestALogThatIsCutAnywhereLosesOnlyThatLine(t *testing.T) {
	l := newLog(t)
	step(l, Entry{Text: "whole"})
	before := l.size
	step(l, Entry{Text: "cut"})
	text, err := os.ReadFile(l.path)
	require.NoError(t, err)
	for size := before; size < len(text); size++ {
		require.NoError(t, os.WriteFile(l.path, append(slices.Clone(text[:size]), make([]byte, size%2)...), 0o600))
		l := At(l.path)
		step(l, Entry{Text: "later"})
		line := texts(timeline(t, l).Line())
		require.Equal(t, []string{"later", "whole"}, slices.DeleteFunc(line, func(text string) bool { return text == "cut" }))
	}
}

func TestAFullLogForgetsItsOlderHalfButNoCheckpoint(t *testing.T) {
	l := newLog(t)
	step(l, Entry{Text: "kept", Checkpoint: "first"})
	for range 2 * MaxBytes / MaxText {
		step(l, Entry{Text: strings.Repeat("€", MaxText)})
	}
	info, err := os.Stat(l.path)
	require.NoError(t, err)
	require.LessOrEqual(t, info.Size(), int64(MaxBytes))
	line := timeline(t, l).Line()
	require.Equal(t, "kept", line[len(line)-1].Text)
	require.Equal(t, 1+2*MaxBytes/MaxText, line[0].Index)
	require.True(t, utf8.ValidString(line[0].Text) && strings.HasSuffix(line[0].Text, "€…"))
}

func TestThinningKeepsTheFirstTheLastAndASpread(t *testing.T) {
	for budget, wanted := range map[int][]int{0: nil, 1: {200}, 2: {1, 200}, 8: {1, 197, 198, 199, 200}} {
		l, kept := newLog(t), map[string]bool{}
		for index := 1; index <= 200; index++ {
			kept[fmt.Sprint(index)] = true
			step(l, Entry{Checkpoint: fmt.Sprint(index)})
			for _, tag := range l.Thin(budget, func(tag string) bool { return kept[tag] }) {
				delete(kept, tag)
			}
		}
		require.Len(t, kept, budget)
		for _, index := range wanted {
			require.True(t, kept[fmt.Sprint(index)], "%d of %v", index, kept)
		}
		if budget == 8 {
			require.True(t, slices.ContainsFunc(l.checkpoints, func(c checkpoint) bool { return c.index > 50 && c.index < 180 }), kept)
		}
	}
}

const formatOne = `
{"format":1}
{"began":{"index":1,"kind":"exec","text":"make","at":"2026-01-02T03:04:05Z","job":9,"process":true,"checkpoint":"c-1"}}
{"ended":1,"outcome":{"exit_code":1,"timed_out":true,"error":"late","duration_ns":5}}
{"mark":"saved","marked_at":1}
{"began":{"index":2,"after":1,"kind":"eval","text":"x","at":"2026-01-02T03:04:05Z"}}
{"tip":1}`

func TestAHistoryOfFormatOneIsReadWhole(t *testing.T) {
	path, at := filepath.Join(t.TempDir(), "log"), time.Date(2026, 1, 2, 3, 4, 5, 0, time.UTC)
	require.NoError(t, os.WriteFile(path, []byte(formatOne), 0o600))
	require.Equal(t, []Entry{
		{
			Index: 1, Kind: Exec, Text: "make", At: at, Job: 9, Process: true, Checkpoint: "c-1", Branches: []string{"saved"},
			Outcome: &Outcome{ExitCode: new(1), TimedOut: true, Error: "late", Duration: 5},
		},
		{Index: 2, After: 1, Kind: Eval, Text: "x", At: at, Undone: true},
	}, timeline(t, At(path)).Entries)
}

func TestANewerHistoryIsRefusedAndUntouched(t *testing.T) {
	const newer = "\n{\"format\":2}"
	l := At(filepath.Join(t.TempDir(), "log"))
	require.NoError(t, os.WriteFile(l.path, []byte(newer), 0o600))
	step(l, Entry{})
	_, err := l.Read()
	require.ErrorIs(t, err, errdefs.Unsupported)
	text, _ := os.ReadFile(l.path)
	require.Equal(t, newer, string(text))
}

func TestALateOutcomeDoesNotBringAnErasedLogBack(t *testing.T) {
	l := newLog(t)
	index := step(l, Entry{})
	require.NoError(t, l.Erase())
	l.End(index, Outcome{})
	require.NoFileExists(t, l.path)
}

func TestCommandText(t *testing.T) {
	require.Equal(t, `echo 'a b' '' 'it'\''s'`, CommandText([]string{"echo", "a b", "", "it's"}))
	require.Equal(t, "ls | wc", CommandText([]string{"/bin/sh", "-c", `exec bash -c "$1"; exec sh -c "$1"`, "sh", "ls | wc"}))
}

func FuzzRead(f *testing.F) {
	f.Add([]byte(formatOne))
	f.Add([]byte(`{"began":{"index":1,"after":1}}`))
	path := filepath.Join(f.TempDir(), "log")
	f.Fuzz(func(t *testing.T, text []byte) {
		require.NoError(t, os.WriteFile(path, text, 0o600))
		if all, _, err := read(path); err == nil {
			require.NoError(t, os.WriteFile(path, all.halved(func(Entry) bool { return true }), 0o600))
			again, _, err := read(path)
			require.NoError(t, err)
			require.Len(t, again.Entries, len(all.Entries))
		}
	})
}
