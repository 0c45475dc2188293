package intercept

import (
	"bytes"
	"io"
	"strings"
)

const (
	maskChunk = 32 << 10
	// maxCompared is how much of a value's start decides whether the end of a stream waits.
	maxCompared = 8
	// minEncodedHeld is the least of an encoded form that waits.
	minEncodedHeld = 4
	// wordBreaks end what could be a value, unless the value has them.
	wordBreaks = " \t\r\n\x00\""
)

// mask overwrites values in a stream with asterisks, so that its length stays.
type mask struct {
	patterns []pattern
	// overlap is the most of a value that can precede a piece.
	overlap int
	// raw is the last piece, after the overlap before it, and clean its masked twin.
	// clean[given:] has not been given out.
	raw, clean []byte
	given      int
}

type pattern struct {
	text []byte
	// minHeld is the shortest start of it that waits for the next piece.
	minHeld int
}

func newMask(disguises []disguise) *mask {
	m := &mask{}
	for _, d := range disguises {
		if len(d.hidden) < minHiddenInBody {
			continue
		}
		p := pattern{text: []byte(d.hidden), minHeld: 1}
		if d.encoded {
			p.minHeld = minEncodedHeld
		}
		m.patterns, m.overlap = append(m.patterns, p), max(m.overlap, len(p.text)-1)
	}
	return m
}

// add takes the next piece. It overwrites what the mask gave out before.
func (m *mask) add(piece []byte) {
	done := min(max(len(m.raw)-m.overlap, 0), m.given)
	m.raw, m.clean = append(append(m.raw[:0], m.raw[done:]...), piece...), append(append(m.clean[:0], m.clean[done:]...), piece...)
	m.given -= done
	for _, p := range m.patterns {
		for at := 0; ; at++ {
			found := bytes.Index(m.raw[at:], p.text)
			if found < 0 {
				break
			}
			at += found
			copy(m.clean[at:], bytes.Repeat([]byte("*"), len(p.text)))
		}
	}
}

func (m *mask) giveUpTo(end int) []byte {
	start := m.given
	m.given = max(start, end)
	return m.clean[start:m.given]
}

// giveAll is for the end of a body or a message.
func (m *mask) giveAll() []byte { return m.giveUpTo(len(m.raw)) }

// giveLines is for a document, of which nobody awaits a part. What it keeps tells nothing about the values.
func (m *mask) giveLines() []byte {
	return m.giveUpTo(max(len(m.raw)-m.overlap, bytes.LastIndexByte(m.raw, '\n')+1)) // no value spans lines
}

// givePromptly keeps only a last word that begins like a value.
//
// A guest can see what is kept, and may choose what a server sends. If all of the
// word had to match, it could guess a value byte by byte. So only its start is compared.
func (m *mask) givePromptly() []byte {
	end := len(m.raw)
	for _, p := range m.patterns {
		for at := len(m.raw) - 1; at >= max(0, len(m.raw)-len(p.text)+1); at-- {
			if b := m.raw[at]; strings.IndexByte(wordBreaks, b) >= 0 && bytes.IndexByte(p.text, b) < 0 {
				break
			}
			tail := m.raw[at:]
			compared := min(len(tail), maxCompared, len(p.text)/4)
			if m.clean[at] != m.raw[at] { // a whole value is no guess
				compared = len(tail)
			}
			if len(tail) >= p.minHeld && bytes.HasPrefix(p.text, tail[:compared]) {
				end = min(end, at)
			}
		}
	}
	return m.giveUpTo(end)
}

// pieces is a reader of what a function returns, call after call.
type pieces struct {
	next func() ([]byte, error)
	rest []byte
	err  error
}

func (r *pieces) Read(p []byte) (int, error) {
	for len(r.rest) == 0 {
		if r.err != nil {
			return 0, r.err
		}
		r.rest, r.err = r.next()
	}
	n := copy(p, r.rest)
	r.rest = r.rest[n:]
	return n, nil
}

// maskBytes loses what it has kept if the source breaks off, since that may be most of a value.
func (m *mask) maskBytes(source io.Reader, isDocument bool) io.Reader {
	buffer := make([]byte, maskChunk)
	return &pieces{next: func() ([]byte, error) {
		n, err := source.Read(buffer)
		m.add(buffer[:n])
		switch {
		case err == io.EOF:
			return m.giveAll(), err
		case isDocument:
			return m.giveLines(), err
		}
		return m.givePromptly(), err
	}}
}
