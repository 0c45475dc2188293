package uffd

import "iter"

const pageSize = 4096

// span is a range of a view's pages, by number.
type span struct{ first, end int64 }

// block returns the aligned span of count pages that holds page.
func block(page, count int64) span {
	first := page - page%count
	return span{first, first + count}
}

func (s span) empty() bool { return s.first >= s.end }

func (s span) bytes() int64 { return (s.end - s.first) * pageSize }

func (s span) within(limit span) span { return span{max(s.first, limit.first), min(s.end, limit.end)} }

// runs splits the span wherever test changes its answer, and yields each part with that answer.
func (s span) runs(test func(page int64) bool) iter.Seq2[span, bool] {
	return func(yield func(span, bool) bool) {
		for first := s.first; first < s.end; {
			answer, end := test(first), first+1
			for end < s.end && test(end) == answer {
				end++
			}
			if !yield(span{first, end}, answer) {
				return
			}
			first = end
		}
	}
}

// pageSet has a bit for each page.
type pageSet []uint64

func newPageSet(pages int64) pageSet { return make(pageSet, (pages+63)/64) }

func (s pageSet) has(page int64) bool { return s[page/64]&(1<<(page%64)) != 0 }

func (s pageSet) add(pages span) {
	for page := pages.first; page < pages.end; page++ {
		s[page/64] |= 1 << (page % 64)
	}
}

func (s pageSet) remove(pages span) {
	for page := pages.first; page < pages.end; page++ {
		s[page/64] &^= 1 << (page % 64)
	}
}
