package document

import (
	"bytes"
	"fmt"
)

const maxDepth = 32

// Kind is the shape of a value.
type Kind int

// The kinds.
const (
	Null Kind = iota
	Scalar
	List
	Table
)

// Node is a value as it was written, in any format. A table keeps repeated keys.
type Node struct {
	Kind Kind
	Line int
	// Key is set on the children of a table.
	Key      string
	Text     string
	Children []Node
}

// lineError is a mistake at a known line of the file.
type lineError struct {
	line  int
	cause error
}

func (e *lineError) Error() string { return fmt.Sprintf("line %d: %v", e.line, e.cause) }

// ErrorAt describes a mistake at a line, which Locate puts beside the file's name.
func ErrorAt(line int, format string, args ...any) error {
	return &lineError{line, fmt.Errorf(format, args...)}
}

func tooDeep(line int) error {
	return ErrorAt(line, "the file may nest at most %d levels", maxDepth)
}

// lineCounter turns offsets into line numbers without rereading the text each time.
type lineCounter struct {
	text             []byte
	offset, newlines int
}

func (c *lineCounter) lineAt(offset int) int {
	offset = min(max(offset, 0), len(c.text))
	if offset < c.offset {
		c.offset, c.newlines = 0, 0
	}
	c.newlines += bytes.Count(c.text[c.offset:offset], []byte("\n"))
	c.offset = offset
	return c.newlines + 1
}
