package document

import (
	"errors"
	"strings"

	"github.com/pelletier/go-toml/v2/unstable"
)

// maxListDistance is how many sections may come between two items of a list. It keeps the search linear.
const maxListDistance = 64

// parseTOML uses the library's parser and not its decoder, which keeps no lines.
func parseTOML(text []byte) (Node, error) {
	p := tomlParser{lines: lineCounter{text: text}}
	p.Reset(text)
	root := Node{Kind: Table, Line: 1}
	section, depth := &root, 1
	for p.NextExpression() {
		expression := p.Expression()
		if expression.Kind == unstable.KeyValue {
			child, err := p.keyValue(expression, depth)
			if err != nil {
				return Node{}, err
			}
			section.Children = append(section.Children, child)
			continue
		}
		header, parts := p.key(expression)
		if depth = 1 + parts; depth > maxDepth {
			return Node{}, tooDeep(header.Line)
		}
		section = openSection(&root, header, expression.Kind == unstable.ArrayTable)
	}
	if syntax, ok := errors.AsType[*unstable.ParserError](p.Error()); ok {
		line := p.lines.lineAt(int(p.Range(syntax.Highlight).Offset))
		return Node{}, ErrorAt(line, "invalid TOML: %s", syntax.Message)
	}
	return root, p.Error()
}

// openSection adds the table that a [header] or, if inList, a [[header]] begins.
func openSection(parent *Node, header Node, inList bool) *Node {
	add := func(parent *Node, child Node) *Node {
		parent.Children = append(parent.Children, child)
		return &parent.Children[len(parent.Children)-1]
	}
	// A header continues a list if it repeats the list's name, or names a part of its last item.
	for i := len(parent.Children) - 1; i >= max(0, len(parent.Children)-maxListDistance); i-- {
		list := &parent.Children[i]
		if list.Kind != List || len(list.Children) == 0 || list.Children[len(list.Children)-1].Kind != Table {
			continue
		}
		if inList && list.Key == header.Key {
			return add(list, Node{Kind: Table, Line: header.Line})
		}
		if rest, within := strings.CutPrefix(header.Key, list.Key+"."); within {
			header.Key = rest
			return openSection(&list.Children[len(list.Children)-1], header, inList)
		}
	}
	if header.Kind = Table; !inList {
		return add(parent, header)
	}
	header.Kind = List
	return add(add(parent, header), Node{Kind: Table, Line: header.Line})
}

type tomlParser struct {
	unstable.Parser
	lines lineCounter
}

// key returns a Node that has only its dotted key and line, and the number of parts.
func (p *tomlParser) key(source *unstable.Node) (n Node, depth int) {
	var parts []string
	for iterator := source.Key(); iterator.Next(); {
		parts = append(parts, string(iterator.Node().Data))
		n.Line = p.lines.lineAt(int(iterator.Node().Raw.Offset))
	}
	n.Key = strings.Join(parts, ".")
	return n, len(parts)
}

func (p *tomlParser) keyValue(source *unstable.Node, depth int) (Node, error) {
	n, parts := p.key(source)
	if depth+parts-1 > maxDepth {
		return Node{}, tooDeep(n.Line)
	}
	return p.fill(n, source.Value(), depth+parts)
}

// fill gives n the value of source.
func (p *tomlParser) fill(n Node, source *unstable.Node, depth int) (Node, error) {
	switch source.Kind {
	case unstable.Array:
		n.Kind = List
	case unstable.InlineTable:
		n.Kind = Table
	default:
		n.Kind, n.Text = Scalar, string(source.Data)
		return n, nil
	}
	if depth > maxDepth {
		return Node{}, tooDeep(n.Line)
	}
	for items := source.Children(); items.Next(); {
		var child Node
		var err error
		if n.Kind == Table {
			child, err = p.keyValue(items.Node(), depth)
		} else {
			child, err = p.fill(Node{Line: n.Line}, items.Node(), depth+1)
		}
		if err != nil {
			return Node{}, err
		}
		n.Children = append(n.Children, child)
	}
	return n, nil
}
