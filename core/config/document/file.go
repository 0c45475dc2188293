// Package document reads the YAML, TOML and JSON files that people write, and keeps
// the line of each value. It runs on every system.
package document

import (
	"bytes"
	"errors"
	"fmt"
	"io"
	"os"
	"path/filepath"
	"strings"

	"golang.org/x/text/encoding/unicode"
	"golang.org/x/text/transform"
)

// MaxBytes is the size of the largest file.
const MaxBytes = 1 << 20

// Viper's own decoders would drop a repeated JSON key, lose line numbers and
// expand aliases before any limit could apply.
var parsers = map[string]func([]byte) (Node, error){
	".yaml": parseYAML, ".yml": parseYAML, ".toml": parseTOML, ".json": parseJSON,
}

// Read parses the file at path.
func Read(path string) (Node, error) {
	text, err := ReadText(path)
	if err != nil {
		return Node{}, err
	}
	return Parse(path, text)
}

// Parse reads text in the format that the end of its name gives. An empty one is Null.
func Parse(name string, text []byte) (Node, error) {
	if len(bytes.TrimSpace(text)) == 0 {
		return Node{}, nil
	}
	parse, ok := parsers[strings.ToLower(filepath.Ext(name))]
	if !ok {
		return Node{}, errors.New("cannot tell the format: the name must end in .yaml, .yml, .toml or .json")
	}
	return parse(text)
}

// Locate puts a file's name, and the line if it is known, before a mistake in it.
func Locate(path string, err error) error {
	if located, ok := errors.AsType[*lineError](err); ok {
		return fmt.Errorf("%s, line %d: %w", path, located.line, located.cause)
	}
	if err != nil {
		return fmt.Errorf("%s: %w", path, err)
	}
	return nil
}

// ReadText returns a file as UTF-8 with plain line ends.
func ReadText(path string) ([]byte, error) {
	file, err := os.Open(path)
	if err != nil {
		return nil, fmt.Errorf("cannot read the file: %w", errors.Unwrap(err))
	}
	data, err := io.ReadAll(io.LimitReader(file, MaxBytes+1))
	_ = file.Close()
	if err != nil {
		return nil, fmt.Errorf("cannot read the file: %w", errors.Unwrap(err))
	}
	return Text(data)
}

// Text is ReadText for a file's content. A byte-order mark names the encoding, which is otherwise UTF-8.
func Text(data []byte) ([]byte, error) {
	if len(data) > MaxBytes {
		return nil, errors.New("the file may be at most 1 MiB")
	}
	// Bytes of other encodings become U+FFFD, which matters only outside comments.
	text, _, err := transform.String(unicode.BOMOverride(unicode.UTF8.NewDecoder()), string(data))
	if err != nil || strings.Contains(text, "\x00") {
		return nil, errors.New("it is neither UTF-8 nor UTF-16 with a byte-order mark: save it as UTF-8")
	}
	return []byte(strings.NewReplacer("\r\n", "\n", "\r", "\n").Replace(text)), nil
}
