// Package textdiff compares and merges texts line by line.
//
// The search is Myers's. It is here because the libraries either take quadratic
// time on some texts or stop by the clock, and a guest chooses the texts.
package textdiff

import (
	"slices"
	"strings"
)

// maxEdits bounds one search. Past it the search starts afresh from its furthest point, so time grows with the length alone.
const maxEdits = 1024

// hunk replaces the lines from oldStart to oldEnd with those from newStart to newEnd.
type hunk struct{ oldStart, oldEnd, newStart, newEnd int }

// text is lines as numbers, and which of them are not in the other text.
type text struct {
	lines []int
	// changed has one more, which is false.
	changed []bool
}

func linesOf(text string) []string { return slices.Collect(strings.Lines(text)) }

func hunksOf(before, after []string) (hunks []hunk) {
	numbers := map[string]int{}
	number := func(lines []string) text {
		t := text{make([]int, len(lines)), make([]bool, len(lines)+1)}
		for i, line := range lines {
			if numbers[line] == 0 {
				numbers[line] = len(numbers) + 1
			}
			t.lines[i], t.changed[i] = numbers[line], true
		}
		return t
	}
	a, b := number(before), number(after)
	markCommon(a, b)
	a.slide(b)
	b.slide(a)
	for x, y := 0, 0; x <= len(before); x, y = x+1, y+1 {
		found := hunk{x, a.runEnd(x), y, b.runEnd(y)}
		if x, y = found.oldEnd, found.newEnd; found.oldStart < x || found.newStart < y {
			hunks = append(hunks, found)
		}
	}
	return hunks
}

func (t text) runEnd(at int) int { return at + slices.Index(t.changed[at:], false) }

// markCommon leaves out of the search what is plainly common, and the lines that only one text has.
func markCommon(a, b text) {
	first, endA, endB := 0, len(a.lines), len(b.lines)
	for ; first < min(endA, endB) && a.lines[first] == b.lines[first]; first++ {
		a.changed[first], b.changed[first] = false, false
	}
	for ; first < min(endA, endB) && a.lines[endA-1] == b.lines[endB-1]; endA, endB = endA-1, endB-1 {
		a.changed[endA-1], b.changed[endB-1] = false, false
	}
	shared := func(own, other []int) (lines, places []int) {
		inOther := map[int]bool{}
		for _, line := range other {
			inOther[line] = true
		}
		for i, line := range own {
			if inOther[line] {
				lines, places = append(lines, line), append(places, first+i)
			}
		}
		return lines, places
	}
	linesA, placesA := shared(a.lines[first:endA], b.lines[first:endB])
	linesB, placesB := shared(b.lines[first:endB], a.lines[first:endA])
	for x, y := 0, 0; x < len(linesA) && y < len(linesB); {
		doneA, doneB := search(linesA[x:], linesB[y:], func(i, j int) { a.changed[placesA[x+i]], b.changed[placesB[y+j]] = false, false })
		x, y = x+doneA, y+doneB
	}
}

// search reports the common lines on a shortest way to the end, or else to the furthest point within maxEdits, and returns that point.
func search(a, b []int, common func(x, y int)) (x, y int) {
	// reach[edits][deletions] is the furthest x, or -1.
	var reach [][]int32
	// enter returns where the last of the edits leads, and how many deletions came before it.
	enter := func(edits, deletions int) (x, earlier int) {
		if edits == 0 {
			return 0, 0
		}
		last, x := reach[edits-1], -1
		if deletions < edits && last[deletions] >= 0 && int(last[deletions])+edits-2*deletions <= len(b) {
			x, earlier = int(last[deletions]), deletions
		}
		if deletions > 0 && last[deletions-1] >= 0 && int(last[deletions-1]) < len(a) && int(last[deletions-1]) >= x {
			x, earlier = int(last[deletions-1])+1, deletions-1
		}
		return x, earlier
	}
	var bestEdits, bestDeletions int
	for edits := 0; edits <= maxEdits && x+y < len(a)+len(b); edits++ {
		row := make([]int32, edits+1)
		for deletions := range row {
			i, _ := enter(edits, deletions)
			j := i + edits - 2*deletions
			for ; i >= 0 && i < len(a) && j < len(b) && a[i] == b[j]; i++ {
				j++
			}
			if row[deletions] = int32(i); i >= 0 && i+j > x+y {
				x, y, bestEdits, bestDeletions = i, j, edits, deletions
			}
		}
		reach = append(reach, row)
	}
	for edits, deletions := bestEdits, bestDeletions; edits >= 0; edits-- {
		from, earlier := enter(edits, deletions)
		for i := from; i < int(reach[edits][deletions]); i++ {
			common(i, i+edits-2*deletions)
		}
		deletions = earlier
	}
	return x, y
}

// slide settles the runs that could stand in several places among equal lines, as git does: joined
// where they can touch, and then as low as they go, unless they can face a change in the other text.
func (t text) slide(other text) {
	// faces[n] is whether the other text has a change after its first n common lines.
	var faces []bool
	for at := 0; at < len(other.changed); at = other.runEnd(at) + 1 {
		faces = append(faces, other.changed[at])
	}
	for start, common := 0, 0; start < len(t.lines); start, common = start+1, common+1 {
		end, facingEnd := t.runEnd(start), 0
		up := func() {
			start, end, common = start-1, end-1, common-1
			for t.changed[start], t.changed[end] = true, false; start > 0 && t.changed[start-1]; {
				start--
			}
		}
		for size := 0; size != end-start; {
			for size, facingEnd = end-start, 0; start > 0 && t.lines[start-1] == t.lines[end-1]; {
				up()
			}
			for ; ; start, end, common = start+1, t.runEnd(end), common+1 {
				if faces[common] {
					facingEnd = end
				}
				if end == len(t.lines) || t.lines[start] != t.lines[end] {
					break
				}
				t.changed[start], t.changed[end] = false, true
			}
		}
		for facingEnd > 0 && end > facingEnd {
			up()
		}
		start = end
	}
}
