package inspect

import (
	"bytes"
	"regexp"

	"golang.org/x/net/http/httpguts"
)

// httpLine matches whatever a lenient server might take for a request line, including HTTP/0.9's.
var httpLine = regexp.MustCompile(`(?s)^GET[\s\v]+(/|\w+://)|[\s\v](?i:HTTP/)`)

// passFirstLine reads a line without its end, and reports whether it begins an HTTP request.
//
// It sends each byte on at once, since another protocol may wait for an answer in
// the middle of a "line". No server acts on a request whose first line has not ended.
func (c *Conn) passFirstLine() (line []byte, isHTTP bool, err error) {
	var start lineStart
	for {
		if _, err := c.guest.Peek(1); err != nil {
			return nil, false, err
		}
		data, _ := c.guest.Peek(c.guest.Buffered())
		n, ended, isText := start.scan(data)
		if !isText {
			return nil, false, nil
		}
		if line = append(line, data[:n]...); len(line) > maxHeld {
			if httpLine.Match(line) {
				return nil, false, errUnreadable
			}
			// Only its end can still make it a request, and then one that is malformed.
			line = append([]byte{0}, line[len(line)-len(" HTTP/"):]...)
		}
		if _, err := c.server.Write(data[:n]); err != nil {
			return nil, false, err
		}
		_, _ = c.guest.Discard(n)
		if ended {
			line = bytes.TrimLeft(line, "\r\n")
			return line, httpLine.Match(bytes.TrimSpace(line)), nil
		}
	}
}

// lineStart follows a line through the blanks before its first word, and that word.
type lineStart struct{ inWord, pastWord bool }

// scan returns how much of data is within the line. isText is false if the first word cannot be a method.
func (s *lineStart) scan(data []byte) (n int, ended, isText bool) {
	for i, b := range data {
		switch {
		case s.inWord && (b == '\r' || b == '\n'):
			return i, true, true
		case s.pastWord:
		case b == ' ' || '\t' <= b && b <= '\r':
			s.pastWord = s.inWord
		case httpguts.IsTokenRune(rune(b)):
			s.inWord = true
		default:
			return i, false, false
		}
	}
	return len(data), false, true
}
