package config

import (
	"bytes"
	"encoding/json"
	"errors"
	"fmt"
	"strings"
)

func parseJSON(text []byte) (node, error) {
	p := jsonParser{decoder: json.NewDecoder(bytes.NewReader(text)), lines: lineCounter{text: text}}
	// Only a pass over the whole text gives a mistake's true offset.
	if syntax, ok := errors.AsType[*json.SyntaxError](json.Unmarshal(text, new(json.RawMessage))); ok {
		line := p.lines.lineAt(int(syntax.Offset) - 1)
		if strings.Contains(syntax.Error(), "exceeded max depth") {
			return node{}, tooDeep(line)
		}
		return node{}, errorAt(line, "invalid JSON: %w%s", syntax, jsonHint(text[:syntax.Offset]))
	}
	p.decoder.UseNumber()
	return p.value(1)
}

// jsonHint names the usual cause, given the text up to and including the mistake.
func jsonHint(text []byte) string {
	last, before := text[len(text)-1], bytes.TrimSpace(text[:len(text)-1])
	switch {
	case last == '/' || last == '#':
		return " (JSON has no comments; YAML and TOML do)"
	case (last == '}' || last == ']') && bytes.HasSuffix(before, []byte(",")):
		return " (remove the comma before it)"
	}
	return ""
}

type jsonParser struct {
	decoder *json.Decoder
	lines   lineCounter
}

func (p *jsonParser) value(depth int) (node, error) {
	token, err := p.decoder.Token()
	n := node{line: p.lines.lineAt(int(p.decoder.InputOffset()))}
	switch {
	case err != nil || token == nil:
		return n, err
	case token == json.Delim('{'):
		n.kind = table
	case token == json.Delim('['):
		n.kind = list
	default:
		n.kind, n.text = scalar, fmt.Sprint(token)
		return n, nil
	}
	if depth > maxDepth {
		return node{}, tooDeep(n.line)
	}
	for p.decoder.More() {
		var key node
		if n.kind == table {
			if key, err = p.value(depth); err != nil {
				return node{}, err
			}
		}
		child, err := p.value(depth + 1)
		if err != nil {
			return node{}, err
		}
		child.key = key.text
		n.children = append(n.children, child)
	}
	_, err = p.decoder.Token()
	return n, err
}
