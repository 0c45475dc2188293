package config

import (
	"errors"
	"strings"

	"github.com/pelletier/go-toml/v2/unstable"
)

// parseTOML uses the library's parser and not its decoder, which keeps no lines.
func parseTOML(text []byte) (node, error) {
	p := tomlParser{lines: lineCounter{text: text}}
	p.Reset(text)
	root := node{kind: table, line: 1}
	section, depth := &root, 1
	for p.NextExpression() {
		expression := p.Expression()
		if expression.Kind == unstable.KeyValue {
			child, err := p.keyValue(expression, depth)
			if err != nil {
				return node{}, err
			}
			section.children = append(section.children, child)
			continue
		}
		header, parts := p.key(expression)
		if depth = 1 + parts; depth > maxDepth {
			return node{}, tooDeep(header.line)
		}
		if expression.Kind == unstable.ArrayTable {
			return node{}, errorAt(header.line, "no setting is an array of tables: write a section as [name], and a list as name = [...]")
		}
		header.kind = table
		root.children = append(root.children, header)
		section = &root.children[len(root.children)-1]
	}
	if syntax, ok := errors.AsType[*unstable.ParserError](p.Error()); ok {
		line := p.lines.lineAt(int(p.Range(syntax.Highlight).Offset))
		if strings.Contains(syntax.Message, "nest") {
			return node{}, tooDeep(line)
		}
		return node{}, errorAt(line, "invalid TOML: %s (a line is key = value, with text and sizes in straight quotes)", syntax.Message)
	}
	return root, p.Error()
}

type tomlParser struct {
	unstable.Parser
	lines lineCounter
}

// key returns a node that has only its dotted key and line, and the number of parts.
func (p *tomlParser) key(source *unstable.Node) (n node, depth int) {
	var parts []string
	for iterator := source.Key(); iterator.Next(); {
		parts = append(parts, string(iterator.Node().Data))
		n.line = p.lines.lineAt(int(iterator.Node().Raw.Offset))
	}
	n.key = strings.Join(parts, ".")
	return n, len(parts)
}

func (p *tomlParser) keyValue(source *unstable.Node, depth int) (node, error) {
	n, parts := p.key(source)
	if depth+parts-1 > maxDepth {
		return node{}, tooDeep(n.line)
	}
	return p.fill(n, source.Value(), depth+parts)
}

// fill gives n the value of source.
func (p *tomlParser) fill(n node, source *unstable.Node, depth int) (node, error) {
	switch source.Kind {
	case unstable.Array:
		n.kind = list
	case unstable.InlineTable:
		n.kind = table
	default:
		n.kind, n.text = scalar, string(source.Data)
		return n, nil
	}
	if depth > maxDepth {
		return node{}, tooDeep(n.line)
	}
	for items := source.Children(); items.Next(); {
		var child node
		var err error
		if n.kind == table {
			child, err = p.keyValue(items.Node(), depth)
		} else {
			child, err = p.fill(node{line: n.line}, items.Node(), depth+1)
		}
		if err != nil {
			return node{}, err
		}
		n.children = append(n.children, child)
	}
	return n, nil
}
