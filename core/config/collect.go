package config

import (
	"path/filepath"
	"slices"
	"strings"

	"github.com/forkd/forkd/core/config/document"
)

// readFile returns a file's checked values by dotted key, with paths made absolute.
func readFile(path string) (map[string]any, error) {
	if strings.HasPrefix(path, "~/") {
		if home, err := homeOf(""); err == nil {
			path = filepath.Join(home, path[2:])
		}
	}
	c := collector{directory: filepath.Dir(path), values: map[string]any{}, lines: map[string]int{}}
	root, err := document.Read(path)
	if root.Kind == document.Scalar || root.Kind == document.List {
		err = document.ErrorAt(root.Line, "want keys and their values, such as listen and data_dir (in YAML, `key: value`)")
	} else if err == nil {
		err = c.addTable("", root)
	}
	return c.values, document.Locate(path, err)
}

// collector matches a parsed file against the known settings.
type collector struct {
	directory string
	values    map[string]any
	lines     map[string]int
}

func (c *collector) addTable(prefix string, parent document.Node) error {
	for _, child := range parent.Children {
		key := prefix + strings.ToLower(child.Key)
		var err error
		switch at := slices.IndexFunc(settings, func(s setting) bool { return s.key == key }); {
		case at >= 0:
			err = c.addValue(settings[at], child)
		case child.Kind == document.Table && len(child.Children) > 0:
			// For an unknown section too: a whole key gets the better suggestion.
			err = c.addTable(key+".", child)
		case len(keysFrom(key+".")) == 0:
			err = document.ErrorAt(child.Line, "unknown key %.100q: did you mean %q?", key, document.Nearest(key, keysFrom("")))
		case child.Kind != document.Table && child.Kind != document.Null:
			err = document.ErrorAt(child.Line, "%s is a section, with the keys %s", key, strings.Join(keysFrom(key+"."), ", "))
		}
		if err != nil {
			return err
		}
	}
	return nil
}

func (c *collector) addValue(s setting, n document.Node) error {
	if first, repeated := c.lines[s.key]; repeated {
		return document.ErrorAt(n.Line, "%s is set twice, first on line %d", s.key, first)
	}
	c.lines[s.key] = n.Line
	value, err := valueOf(s.key, n)
	if err != nil || value == nil {
		return err
	}
	if err := s.assign(&Config{}, value); err != nil {
		return document.ErrorAt(n.Line, "%w", err)
	}
	if text := textOf(value); s.isPath && text != "" {
		if value, err = resolvePath(text, c.directory); err != nil {
			return document.ErrorAt(n.Line, "%w", err)
		}
	}
	c.values[s.key] = value
	return nil
}

// valueOf returns nil, a string or a list of strings.
func valueOf(key string, n document.Node) (any, error) {
	switch n.Kind {
	case document.Null:
		return nil, nil
	case document.List:
		texts := []string{}
		for _, item := range n.Children {
			text, err := scalarOf(key, item)
			if err != nil {
				return nil, err
			}
			texts = append(texts, text)
		}
		return texts, nil
	case document.Table:
		if key == mirrorsKey {
			return pairsOf(key, "", n)
		}
	}
	return scalarOf(key, n)
}

// pairsOf returns a section's entries as name=value. TOML makes a section of each part of a name with dots.
func pairsOf(key, prefix string, section document.Node) (pairs []string, err error) {
	for _, child := range section.Children {
		var more []string
		if child.Kind == document.Table {
			more, err = pairsOf(key, prefix+child.Key+".", child)
		} else {
			more = []string{prefix + child.Key + "=" + child.Text}
			_, err = scalarOf(key, child)
		}
		if pairs = append(pairs, more...); err != nil {
			return nil, err
		}
	}
	return pairs, nil
}

func scalarOf(key string, n document.Node) (string, error) {
	switch {
	case n.Kind != document.Scalar && key == pluginSettingsKey:
		return "", document.ErrorAt(n.Line, `%s takes a list of strings, each "KIND.NAME.key=value"`, key)
	case n.Kind != document.Scalar:
		return "", document.ErrorAt(n.Line, "%s takes one value, not a section or a list", key)
	}
	return n.Text, n.CheckEncoding(key)
}
