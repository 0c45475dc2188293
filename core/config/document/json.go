package document

import (
	"bytes"
	"encoding/json"
	"errors"
	"fmt"
)

func parseJSON(text []byte) (Node, error) {
	p := jsonParser{decoder: json.NewDecoder(bytes.NewReader(text)), lines: lineCounter{text: text}}
	// Only a pass over the whole text gives a mistake's true offset.
	if syntax, ok := errors.AsType[*json.SyntaxError](json.Unmarshal(text, new(json.RawMessage))); ok {
		return Node{}, ErrorAt(p.lines.lineAt(int(syntax.Offset)-1), "invalid JSON: %w", syntax)
	}
	p.decoder.UseNumber()
	return p.value(1)
}

type jsonParser struct {
	decoder *json.Decoder
	lines   lineCounter
}

func (p *jsonParser) value(depth int) (Node, error) {
	token, err := p.decoder.Token()
	n := Node{Line: p.lines.lineAt(int(p.decoder.InputOffset()))}
	switch {
	case err != nil || token == nil:
		return n, err
	case token == json.Delim('{'):
		n.Kind = Table
	case token == json.Delim('['):
		n.Kind = List
	default:
		n.Kind, n.Text = Scalar, fmt.Sprint(token)
		return n, nil
	}
	if depth > maxDepth {
		return Node{}, tooDeep(n.Line)
	}
	for p.decoder.More() {
		var key Node
		if n.Kind == Table {
			if key, err = p.value(depth); err != nil {
				return Node{}, err
			}
		}
		child, err := p.value(depth + 1)
		if err != nil {
			return Node{}, err
		}
		child.Key = key.Text
		n.Children = append(n.Children, child)
	}
	_, err = p.decoder.Token()
	return n, err
}
