package textdiff

import (
	"fmt"
	"slices"
	"strings"
)

const contextLines = 3

// Unified returns the hunks of a patch, without its header.
func Unified(before, after string) string {
	a, b := linesOf(before), linesOf(after)
	var patch strings.Builder
	write := func(mark string, lines []string) {
		for _, line := range lines {
			if patch.WriteString(mark + line); !strings.HasSuffix(line, "\n") {
				patch.WriteString("\n\\ No newline at end of file\n")
			}
		}
	}
	span := func(start, end int) string { return fmt.Sprintf("%d,%d", min(start+1, end), end-start) }
	for hunks := hunksOf(a, b); len(hunks) > 0; {
		count := 1
		for count < len(hunks) && hunks[count].oldStart-hunks[count-1].oldEnd <= 2*contextLines {
			count++
		}
		first, last := hunks[0], hunks[count-1]
		above, below := min(contextLines, first.oldStart), min(contextLines, len(a)-last.oldEnd)
		fmt.Fprintf(&patch, "@@ -%s +%s @@\n", span(first.oldStart-above, last.oldEnd+below), span(first.newStart-above, last.newEnd+below))
		at := first.oldStart - above
		for _, h := range hunks[:count] {
			write(" ", a[at:h.oldStart])
			write("-", a[h.oldStart:h.oldEnd])
			write("+", b[h.newStart:h.newEnd])
			at = h.oldEnd
		}
		write(" ", a[at:at+below])
		hunks = hunks[count:]
	}
	return patch.String()
}

// side is one descendant of the base, read from the top.
type side struct {
	lines []string
	hunks []hunk
	// shift is how far its lines are from the base's, past the hunks that were taken.
	shift int
}

// take passes the hunks that begin by the base's line end, and returns where they end.
func (s *side) take(end int) int {
	for ; len(s.hunks) > 0 && s.hunks[0].oldStart <= end; s.hunks = s.hunks[1:] {
		end, s.shift = max(end, s.hunks[0].oldEnd), s.hunks[0].newEnd-s.hunks[0].oldEnd
	}
	return end
}

func (s *side) next(otherwise int) int {
	if len(s.hunks) == 0 {
		return otherwise
	}
	return min(otherwise, s.hunks[0].oldStart)
}

// Merge applies to ours what theirs has changed in base. As in git, changes that differ conflict
// if they overlap or touch. conflicts has the line of ours at which each begins, from 1.
func Merge(base, ours, theirs string) (merged string, conflicts []int) {
	old := linesOf(base)
	a, b := &side{lines: linesOf(ours)}, &side{lines: linesOf(theirs)}
	a.hunks, b.hunks = hunksOf(old, a.lines), hunksOf(old, b.lines)
	var result []string
	at := 0
	for len(a.hunks)+len(b.hunks) > 0 {
		start := a.next(b.next(len(old)))
		result = append(result, old[at:start]...)
		fromA, fromB, leftA, leftB := start+a.shift, start+b.shift, len(a.hunks), len(b.hunks)
		for at = start; a.next(b.next(at+1)) <= at; {
			at = a.take(b.take(at))
		}
		linesA, linesB := a.lines[fromA:at+a.shift], b.lines[fromB:at+b.shift]
		switch {
		case len(a.hunks) == leftA:
			result = append(result, linesB...)
		case len(b.hunks) == leftB || slices.Equal(linesA, linesB):
			result = append(result, linesA...)
		default:
			conflicts = append(conflicts, fromA+1)
		}
	}
	if len(conflicts) > 0 {
		return "", conflicts
	}
	return strings.Join(append(result, old[at:]...), ""), nil
}
