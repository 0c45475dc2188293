package config

import (
	"bytes"
	"errors"
	"fmt"
	"io"
	"os"
	"path/filepath"
	"regexp"
	"strings"

	"golang.org/x/text/encoding/unicode"
	"golang.org/x/text/transform"
)

const maxFileBytes = 1 << 20

var (
	// beforeValue matches a line's indent, key and separator.
	beforeValue   = regexp.MustCompile(`(?m)^[\pZ\t]*["\w.-]*[\pZ\t]*[:=]?[\pZ\t]*`)
	markdownFence = regexp.MustCompile("\\A```\\w*|(?m:^)```\\s*\\z")
)

// Viper's own decoders would drop a repeated JSON key, lose line numbers and
// expand aliases before any limit could apply.
var parsers = map[string]func([]byte) (node, error){
	".yaml": parseYAML, ".yml": parseYAML, ".toml": parseTOML, ".json": parseJSON,
}

// readFile returns a file's checked values by dotted key, with paths made absolute.
func readFile(path string) (map[string]any, error) {
	if strings.HasPrefix(path, "~/") {
		if home, err := homeOf(""); err == nil {
			path = filepath.Join(home, path[2:])
		}
	}
	values, err := parseFile(path)
	if located, ok := errors.AsType[*lineError](err); ok {
		return nil, fmt.Errorf("%s, line %d: %w", path, located.line, located.cause)
	}
	if err != nil {
		return nil, fmt.Errorf("%s: %w", path, err)
	}
	return values, nil
}

func parseFile(path string) (map[string]any, error) {
	text, err := readText(path)
	if err != nil {
		return nil, err
	}
	if len(bytes.TrimSpace(text)) == 0 {
		return nil, nil
	}
	parse, ok := parsers[strings.ToLower(filepath.Ext(path))]
	if !ok {
		return nil, errors.New("cannot tell the format: the name must end in .yaml, .yml, .toml or .json")
	}
	root, err := parse(text)
	if err != nil {
		return nil, err
	}
	return collect(root, filepath.Dir(path))
}

// readText returns a file as UTF-8 with plain line ends, however it was saved.
func readText(path string) ([]byte, error) {
	file, err := os.Open(path)
	if err != nil {
		return nil, fmt.Errorf("cannot read the configuration file: %w", errors.Unwrap(err))
	}
	data, err := io.ReadAll(io.LimitReader(file, maxFileBytes+1))
	_ = file.Close()
	if err != nil {
		return nil, fmt.Errorf("cannot read the configuration file: %w", errors.Unwrap(err))
	}
	if len(data) > maxFileBytes {
		return nil, errors.New("a configuration file may be at most 1 MiB")
	}

	// Without a byte order mark, UTF-16 shows in the zero half of its first character.
	encoding := unicode.UTF8
	if len(data) >= 2 && data[0] == 0 {
		encoding = unicode.UTF16(unicode.BigEndian, unicode.IgnoreBOM)
	} else if len(data) >= 2 && data[1] == 0 {
		encoding = unicode.UTF16(unicode.LittleEndian, unicode.IgnoreBOM)
	}
	// Bytes of other encodings become U+FFFD, which matters only outside comments.
	text, _, err := transform.Bytes(unicode.BOMOverride(encoding.NewDecoder()), data)
	if err != nil || bytes.IndexByte(text, 0) >= 0 {
		return nil, errors.New("it is not UTF-8 or UTF-16 text")
	}
	return tidy(string(text)), nil
}

// tidy undoes what editors and web pages do to text, keeping every line's number.
func tidy(text string) []byte {
	text = strings.NewReplacer("\r\n", "\n", "\r", "\n", "\ufeff", "").Replace(text)
	text = beforeValue.ReplaceAllStringFunc(text, func(start string) string { return strings.ReplaceAll(start, "\u00a0", " ") })
	return []byte(markdownFence.ReplaceAllString(text, ""))
}
