package screen

import (
	"fmt"
	"image/color"
	"strings"

	uv "github.com/charmbracelet/ultraviolet"
	"github.com/charmbracelet/x/ansi"

	"github.com/forkd/forkd/bridge/api"
)

// maxCellRunes is enough for the longest emoji.
const maxCellRunes = 12

var attributes = []struct {
	bit  uint8
	name string
}{{uv.AttrBold, "bold"}, {uv.AttrFaint, "faint"}, {uv.AttrItalic, "italic"}, {uv.AttrReverse, "reverse"}, {uv.AttrConceal, "conceal"}, {uv.AttrStrikethrough, "strike"}}

// Frame returns what is on the screen, and the lines that have left it since the last call.
func (s *Screen) Frame() *api.Screen {
	s.mu.Lock()
	defer s.mu.Unlock()
	e := s.emulator
	frame := &api.Screen{Scrolled: [][]api.Span{}, ApplicationKeys: s.modes[ansi.ModeCursorKeys], BracketedPaste: s.modes[ansi.ModeBracketedPaste]}
	for _, line := range e.Scrollback().Lines() {
		frame.Scrolled = append(frame.Scrolled, spansOf(line, -1))
	}
	e.ClearScrollback()
	line := make(uv.Line, e.Width())
	for y := range e.Height() {
		for x := range line {
			line[x] = *e.CellAt(x, y)
		}
		cursor := -1
		if at := e.CursorPosition(); at.Y == y && !e.CursorHidden() {
			cursor = at.X
		}
		frame.Lines = append(frame.Lines, spansOf(line, cursor))
	}
	return frame
}

// spansOf joins ASCII of one style. Any other character stands alone with its width, which a font may not agree with.
func spansOf(line uv.Line, cursor int) []api.Span {
	for len(line) > cursor+1 && line[len(line)-1].Equal(&uv.EmptyCell) {
		line = line[:len(line)-1]
	}
	spans := []api.Span{}
	for x := 0; x < len(line); {
		first, end := line[x], x+1
		span := api.Span{Foreground: colorName(first.Style.Fg), Background: colorName(first.Style.Bg), Styles: styleNames(first.Style)}
		if x == cursor {
			span.Styles = append(span.Styles, "cursor")
		}
		if len(first.Content) == 1 {
			var text strings.Builder
			for text.WriteString(first.Content); end < len(line) && x != cursor && end != cursor && len(line[end].Content) == 1 && line[end].Style.Equal(&first.Style); end++ {
				text.WriteString(line[end].Content)
			}
			span.Text = text.String()
		} else {
			span.Text, span.Cells = fmt.Sprintf("%.*s", maxCellRunes, first.Content), max(first.Width, 1)
			end = x + span.Cells
		}
		spans, x = append(spans, span), end
	}
	return spans
}

func styleNames(style uv.Style) (names []string) {
	for _, attribute := range attributes {
		if style.Attrs&attribute.bit != 0 {
			names = append(names, attribute.name)
		}
	}
	if style.Underline != uv.UnderlineNone {
		names = append(names, "underline")
	}
	return names
}

// colorName leaves the first 16 to the client's palette.
func colorName(c color.Color) string {
	switch index := c.(type) {
	case nil:
		return ""
	case ansi.BasicColor:
		return fmt.Sprint(uint8(index))
	case ansi.IndexedColor:
		if index < 16 {
			return fmt.Sprint(uint8(index))
		}
	}
	r, g, b, _ := c.RGBA()
	return fmt.Sprintf("#%02x%02x%02x", r>>8, g>>8, b>>8)
}
