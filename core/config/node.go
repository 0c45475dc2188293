package config

import (
	"bytes"
	"fmt"
)

const maxDepth = 32

type kind int

const (
	null kind = iota
	scalar
	list
	table
)

// node is a value as it was written, in any format. A table keeps repeated keys.
type node struct {
	kind kind
	line int
	// key is set on the children of a table.
	key      string
	text     string
	children []node
}

// lineError is a mistake at a known line of the file.
type lineError struct {
	line  int
	cause error
}

func (e *lineError) Error() string { return fmt.Sprintf("line %d: %v", e.line, e.cause) }

func errorAt(line int, format string, args ...any) error {
	return &lineError{line, fmt.Errorf(format, args...)}
}

func tooDeep(line int) error {
	return errorAt(line, "a configuration file may nest at most %d levels", maxDepth)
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
