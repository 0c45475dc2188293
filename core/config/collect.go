package config

import (
	"strings"
	"unicode/utf8"
)

// collector matches a parsed file against the known settings.
type collector struct {
	folder string
	values map[string]any
	lines  map[string]int
}

func collect(root node, folder string) (map[string]any, error) {
	if root.kind != table && root.kind != null {
		return nil, errorAt(root.line, "want keys and their values, such as listen and data_dir (in YAML, `key: value`)")
	}
	c := collector{folder: folder, values: map[string]any{}, lines: map[string]int{}}
	return c.values, c.addTable("", root)
}

func (c *collector) addTable(prefix string, parent node) error {
	for _, child := range parent.children {
		key := prefix + strings.ToLower(strings.TrimSpace(child.key))
		var err error
		switch s, known := findSetting(key); {
		case known:
			err = c.addValue(s, child)
		case child.kind == table && len(child.children) > 0:
			// For an unknown section too: a whole key gets the better suggestion.
			err = c.addTable(key+".", child)
		case len(keysUnder(key)) == 0:
			err = errorAt(child.line, "unknown key %.100q: did you mean %q?", key, nearestKey(key))
		case child.kind != table && child.kind != null:
			err = errorAt(child.line, "%s is a section, with the keys %s", key, strings.Join(keysUnder(key), ", "))
		}
		if err != nil {
			return err
		}
	}
	return nil
}

func (c *collector) addValue(s setting, n node) error {
	if first, repeated := c.lines[s.key]; repeated {
		return errorAt(n.line, "%s is set twice, first on line %d", s.key, first)
	}
	c.lines[s.key] = n.line
	value, err := valueOf(s.key, n)
	if err != nil || value == nil {
		return err
	}
	if err := s.assign(&Config{}, value); err != nil {
		return &lineError{n.line, err}
	}
	if text := textOf(value); s.isPath && text != "" {
		if value, err = resolvePath(text, c.folder); err != nil {
			return &lineError{n.line, err}
		}
	}
	c.values[s.key] = value
	return nil
}

// valueOf returns nil, a string or a list of strings.
func valueOf(key string, n node) (any, error) {
	switch n.kind {
	case null:
		return nil, nil
	case list:
		texts := []string{}
		for _, item := range n.children {
			text, err := scalarOf(key, item)
			if err != nil {
				return nil, err
			}
			texts = append(texts, text)
		}
		return texts, nil
	default:
		return scalarOf(key, n)
	}
}

func scalarOf(key string, n node) (string, error) {
	switch {
	case n.kind != scalar && key == pluginSettingsKey:
		return "", errorAt(n.line, `%s takes a list of strings, each "KIND.NAME.key=value"`, key)
	case n.kind != scalar:
		return "", errorAt(n.line, "%s takes one value, not a section or a list", key)
	case strings.ContainsRune(n.text, utf8.RuneError):
		return "", errorAt(n.line, "%s has characters that are not UTF-8: save the file as UTF-8", key)
	}
	return n.text, nil
}
