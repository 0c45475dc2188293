package intercept

import (
	"bytes"
	"io"
	"net/http"
)

const maskChunk = 32 << 10

// masked overwrites values in a reply's body with asterisks, so that its length stays.
//
// To find a value that straddles two reads, the end of each must wait for the
// next. Only a document's does, so that no stream is delayed. What waits must
// not depend on the values, or a guest could guess them a byte at a time.
type masked struct {
	io.ReadCloser
	hidden [][]byte
	// overlap is the most of a value that can precede a read.
	overlap    int
	isDocument bool
	atEnd      func()

	// raw is what was read last, after the overlap before it, and clean its masked
	// twin. clean[given:ready] can be given out.
	raw, clean   []byte
	given, ready int
	err          error
}

func (s *swap) hideInBody(reply *http.Response) io.ReadCloser {
	m := &masked{
		ReadCloser: reply.Body, atEnd: func() { s.hideInHeader(reply.Trailer) },
		isDocument: reply.ContentLength >= 0 || reply.StatusCode >= http.StatusMultipleChoices,
	}
	for _, d := range s.disguises {
		if len(d.hidden) >= minHiddenInBody {
			m.hidden, m.overlap = append(m.hidden, []byte(d.hidden)), max(m.overlap, len(d.hidden)-1)
		}
	}
	return m
}

func (m *masked) Read(p []byte) (int, error) {
	for m.given == m.ready {
		if m.err != nil {
			return 0, m.err
		}
		m.fill()
	}
	n := copy(p, m.clean[m.given:m.ready])
	m.given += n
	return n, nil
}

func (m *masked) fill() {
	if m.raw == nil {
		m.raw = make([]byte, 0, m.overlap+maskChunk)
	}
	done := max(len(m.raw)-m.overlap, 0)
	m.raw, m.clean = append(m.raw[:0], m.raw[done:]...), append(m.clean[:0], m.clean[done:]...)
	m.given -= done

	kept := len(m.raw)
	n, err := m.ReadCloser.Read(m.raw[kept:cap(m.raw)])
	m.raw, m.err = m.raw[:kept+n], err
	m.clean = append(m.clean, m.raw[kept:]...)
	for _, value := range m.hidden {
		for at := 0; ; at++ {
			found := bytes.Index(m.raw[at:], value)
			if found < 0 {
				break
			}
			at += found
			copy(m.clean[at:], bytes.Repeat([]byte("*"), len(value)))
		}
	}

	m.ready = len(m.raw)
	if m.isDocument && err != io.EOF { // no value spans lines
		m.ready = max(m.given, len(m.raw)-m.overlap, bytes.LastIndexByte(m.raw, '\n')+1)
	}
}

// Close is when a reverse proxy takes the trailers.
func (m *masked) Close() error {
	defer m.atEnd()
	return m.ReadCloser.Close()
}
