// Package screen turns a terminal's output into rows of styled text, for clients that have no emulator of their own.
package screen

import (
	"bytes"
	"context"
	"io"
	"reflect"
	"sync"
	"sync/atomic"
	"unicode/utf8"

	"github.com/charmbracelet/x/ansi"
	"github.com/charmbracelet/x/vt"

	"github.com/forkd/forkd/bridge/api"
	"github.com/forkd/forkd/core/errdefs"
)

// A guest decides what is drawn, so these bound what it can make the daemon hold or do.
const (
	maxCols, maxRows = 400, 150
	maxScrolled      = 1000
	// maxPiece also bounds the combining marks in one cell.
	maxPiece = 512
	// maxRepeat is for the sequences that loop as often as they are told to.
	maxRepeat    = 1000
	repeating    = "@IPXZb"
	hyperlinkOSC = 8
)

// Screen is safe for concurrent use.
type Screen struct {
	mu       sync.Mutex
	emulator *vt.Emulator
	modes    map[ansi.Mode]bool
	// answering is false while old output is replayed, whose questions have had their answers.
	answering atomic.Bool
}

// New returns a screen that passes its answers to the program's questions, such as for the cursor's position, to answer.
func New(size api.Window, answer func([]byte)) (*Screen, error) {
	if size.Cols < 1 || size.Rows < 1 || size.Cols > maxCols || size.Rows > maxRows {
		return nil, errdefs.Invalid.Errorf("a screen has 1 to %d cols and 1 to %d rows", maxCols, maxRows)
	}
	e := vt.NewEmulator(size.Cols, size.Rows)
	s := &Screen{emulator: e, modes: map[ansi.Mode]bool{}}
	e.SetScrollbackSize(maxScrolled)
	// The library keeps 10,000 lines of the alternate screen too, and has no call to change that.
	(*vt.Screen)(reflect.ValueOf(e).Elem().FieldByName("scrs").Index(1).Addr().UnsafePointer()).SetScrollback(nil)
	e.RegisterOscHandler(hyperlinkOSC, func([]byte) bool { return true })
	for _, final := range repeating {
		e.RegisterCsiHandler(int(final), func(params ansi.Params) (handled bool) {
			count, _, _ := params.Param(0, 1)
			return count > maxRepeat
		})
	}
	note := func(set bool) func(ansi.Mode) {
		return func(mode ansi.Mode) {
			if mode == ansi.ModeCursorKeys || mode == ansi.ModeBracketedPaste {
				s.modes[mode] = set
			}
		}
	}
	e.SetCallbacks(vt.Callbacks{EnableMode: note(true), DisableMode: note(false)})
	go func() {
		for buffer := make([]byte, maxPiece); ; {
			count, err := e.Read(buffer)
			if err != nil {
				return
			} else if count > 0 && s.answering.Load() {
				answer(bytes.Clone(buffer[:count]))
			}
		}
	}()
	return s, nil
}

// StartAnswering marks the end of the output that is replayed.
func (s *Screen) StartAnswering() {
	if !s.answering.Load() {
		_, _ = io.WriteString(s.emulator.InputPipe(), "") // returns once the last old answer has been dropped
		s.answering.Store(true)
	}
}

// Write draws output.
func (s *Screen) Write(ctx context.Context, output []byte) (err error) {
	s.mu.Lock()
	defer s.mu.Unlock()
	defer func() {
		if fault := recover(); fault != nil {
			err = errdefs.Internal.Errorf("the terminal emulator has failed on this output: %v", fault)
		}
	}()
	for len(output) > 0 && ctx.Err() == nil {
		piece := output[:min(len(output), maxPiece)]
		// A cut before an ASCII character parts no letter from its marks.
		if cut := bytes.LastIndexFunc(piece, func(r rune) bool { return r < utf8.RuneSelf }); cut > 0 && len(piece) < len(output) {
			piece = piece[:cut]
		}
		_, _ = s.emulator.Write(piece)
		output = output[len(piece):]
	}
	return context.Cause(ctx)
}

// Close ends its answers.
func (s *Screen) Close() { _ = s.emulator.Close() }
