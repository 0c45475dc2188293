package document

import (
	"bytes"
	"errors"
	"io"

	"go.yaml.in/yaml/v3"
)

func parseYAML(text []byte) (Node, error) {
	var root Node
	converter := yamlConverter{budget: 2 * MaxBytes}
	for decoder := yaml.NewDecoder(bytes.NewReader(text)); ; {
		var document yaml.Node
		if err := decoder.Decode(&document); errors.Is(err, io.EOF) {
			return root, nil
		} else if err != nil {
			return Node{}, err
		}
		content, err := converter.convert(document.Content[0], 1)
		switch {
		case err != nil:
			return Node{}, err
		case root.Kind == Null:
			root = content
		case content.Kind != Null:
			return Node{}, ErrorAt(document.Line, "a second YAML document starts here: the file may hold only one")
		}
	}
}

// yamlConverter expands aliases, but only to about the size that a file may have.
type yamlConverter struct{ budget int }

func (c *yamlConverter) convert(source *yaml.Node, depth int) (Node, error) {
	n := Node{Line: source.Line}
	if source.Kind == yaml.AliasNode {
		source = source.Alias
	}
	if c.budget -= 1 + len(source.Value); c.budget < 0 {
		return Node{}, ErrorAt(n.Line, "its aliases expand past the 1 MiB that the file may have")
	}
	if source.Kind == yaml.ScalarNode {
		if source.ShortTag() != "!!null" {
			n.Kind, n.Text = Scalar, source.Value
		}
		return n, nil
	}
	if depth > maxDepth {
		return Node{}, tooDeep(n.Line)
	}
	n.Kind = List
	if source.Kind == yaml.MappingNode {
		n.Kind = Table
	}
	for i, item := range source.Content {
		if n.Kind == Table && i%2 == 0 {
			continue
		}
		child, err := c.convert(item, depth+1)
		if err != nil {
			return Node{}, err
		}
		if n.Kind == Table {
			child.Key, child.Line = source.Content[i-1].Value, source.Content[i-1].Line
		}
		n.Children = append(n.Children, child)
	}
	return n, nil
}
