package screen

import (
	"context"
	"runtime"
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/forkd/forkd/bridge/api"
)

func drawn(t *testing.T, size api.Window, output string) *Screen {
	s, err := New(size, func([]byte) {})
	require.NoError(t, err)
	t.Cleanup(s.Close)
	require.NoError(t, s.Write(t.Context(), []byte(output)))
	return s
}

func TestFrames(t *testing.T) {
	s := drawn(t, api.Window{Cols: 10, Rows: 2}, "gone\r\n\x1b(0lq\x1b(B\x1b[1;31mab\x1b[0;48;2;1;2;3m界\x1b[m\r\ne\u0301x\x1b[?1h")
	assert.Equal(t, &api.Screen{
		Scrolled: [][]api.Span{{{Text: "gone"}}},
		Lines: [][]api.Span{
			{{Text: "┌", Cells: 1}, {Text: "─", Cells: 1}, {Text: "ab", Foreground: "1", Styles: []string{"bold"}}, {Text: "界", Cells: 2, Background: "#010203"}},
			{{Text: "e\u0301", Cells: 1}, {Text: "x"}, {Text: " ", Styles: []string{"cursor"}}},
		},
		ApplicationKeys: true,
	}, s.Frame())
	assert.Empty(t, s.Frame().Scrolled)
}

func TestOnlyNewQuestionsAreAnswered(t *testing.T) {
	answers := make(chan string, 2)
	s, err := New(api.Window{Cols: 10, Rows: 2}, func(answer []byte) { answers <- string(answer) })
	require.NoError(t, err)
	defer s.Close()
	require.NoError(t, s.Write(t.Context(), []byte("\x1b[6n")))
	s.StartAnswering()
	require.NoError(t, s.Write(t.Context(), []byte("abc\x1b[6n")))
	assert.Equal(t, "\x1b[1;4R", <-answers)
}

func TestAGuestCannotMakeItHoldOrDoMuch(t *testing.T) {
	var before, after runtime.MemStats
	runtime.GC()
	runtime.ReadMemStats(&before)
	flood := "\x1b[41m" + strings.Repeat("\x1b[150S", 100)
	s := drawn(t, api.Window{Cols: maxCols, Rows: maxRows}, flood+"\x1b[?1049h"+flood+"x\x1b[2000000000b"+strings.Repeat("\u0301", 1<<16))
	runtime.GC()
	runtime.ReadMemStats(&after)
	assert.Less(t, after.HeapAlloc, before.HeapAlloc+100<<20)
	frame := s.Frame()
	assert.Len(t, frame.Scrolled, maxScrolled)
	assert.Less(t, len(frame.Lines[0]), 5)

	ended, cancel := context.WithCancel(t.Context())
	cancel()
	require.ErrorIs(t, s.Write(ended, []byte("x")), context.Canceled)
	_, err := New(api.Window{Cols: maxCols + 1, Rows: 1}, nil)
	require.ErrorContains(t, err, "1 to 400 cols")
}
