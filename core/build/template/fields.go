package template

import (
	"regexp"
	"strings"
	"unicode"

	"github.com/forkd/forkd/core/config/document"
	"github.com/forkd/forkd/core/errdefs"
)

// verbatim keeps text as it is, for a shell or for Python.
func verbatim(into *string) field {
	return func(key string, n document.Node) error {
		if n.Kind == document.Table {
			return document.ErrorAt(n.Line, "%s takes text, not a section (in YAML, text that holds `: ` needs quotes, or `|` before it)", key)
		}
		if n.Kind == document.List {
			return document.ErrorAt(n.Line, "%s takes one value, not a list", key)
		}
		*into = n.Text
		return n.CheckEncoding(key)
	}
}

// word reads a name or a path.
func word(into *string) field {
	return func(key string, n document.Node) error {
		if err := document.CheckUnquoted(key, n.Text); err != nil {
			return document.ErrorAt(n.Line, "%w", err)
		}
		n.Text = strings.TrimSpace(n.Text)
		return verbatim(into)(key, n)
	}
}

func parsed[T any](into *T, parse func(string) (T, error)) field {
	return func(key string, n document.Node) (err error) {
		var text string
		if err := word(&text)(key, n); err != nil || text == "" {
			return err
		}
		if *into, err = parse(text); err != nil {
			return document.ErrorAt(n.Line, "%s cannot be %.200q: %w", key, text, err)
		}
		return nil
	}
}

// each reads a list, or one value in its place.
func each(read field) field {
	return func(key string, n document.Node) error {
		if n.Kind != document.List {
			return read(key, n)
		}
		for _, item := range n.Children {
			if item.Kind == document.Null {
				continue
			}
			if err := read(key, item); err != nil {
				return err
			}
		}
		return nil
	}
}

// lines reads text, or a list of its lines.
func lines(into *string) field {
	return each(func(key string, n document.Node) error {
		var line string
		err := verbatim(&line)(key, n)
		if *into != "" {
			*into += "\n"
		}
		*into += line
		return err
	})
}

func appendWord(into *[]string) field {
	return func(key string, n document.Node) error {
		*into = append(*into, "")
		return word(&(*into)[len(*into)-1])(key, n)
	}
}

func packagesInto(into *[]string) field {
	return func(key string, n document.Node) error {
		var text string
		if err := word(&text)(key, n); err != nil {
			return err
		}
		for _, name := range strings.FieldsFunc(text, func(r rune) bool { return r == ',' || unicode.IsSpace(r) }) {
			if err := CheckPackage(name); err != nil {
				return document.ErrorAt(n.Line, "%w", err)
			}
			*into = append(*into, name)
		}
		return nil
	}
}

// To apt, a name that ends in a hyphen is one to remove.
var packageShape = regexp.MustCompile(`^[a-z0-9][a-z0-9+.-]{0,100}[a-z0-9+](=[0-9][A-Za-z0-9.+:~-]{0,100})?$`)

// CheckPackage refuses all but a Debian package's name, with an optional =version.
func CheckPackage(name string) error {
	if !packageShape.MatchString(name) || strings.HasSuffix(name, "-") {
		return errdefs.Invalid.Errorf("packages: %.120q is not the name of a Debian package, such as jq or libpq-dev=15.8-0", name)
	}
	return nil
}

// ParseDebian returns the code name of a release that is given by name or number, or nothing for the default.
func ParseDebian(release string) (string, error) {
	switch strings.ToLower(release) {
	case "", "12", "bookworm":
		return "", nil
	case "13", "trixie":
		return "trixie", nil
	}
	return "", errdefs.Invalid.Errorf("the releases of Debian that forkd knows are 12 (bookworm) and 13 (trixie)")
}

// pairs reads a section, or a list of NAME=value.
func pairs(into *map[string]string) field {
	return func(key string, n document.Node) error {
		if n.Kind == document.Scalar {
			n.Children = []document.Node{n}
		}
		*into = map[string]string{}
		for _, item := range n.Children {
			name, value, named := strings.TrimSpace(item.Key), "", true
			if err := verbatim(&value)(key, item); err != nil {
				return err
			}
			if n.Kind != document.Table {
				name, value, named = strings.Cut(value, "=")
			}
			if !named || name == "" || strings.Contains(name, "=") {
				return document.ErrorAt(item.Line, "%s takes names and their values: a section, or a list of NAME=value", key)
			}
			if _, repeated := (*into)[name]; repeated {
				return document.ErrorAt(item.Line, "%s sets %.100q twice", key, name)
			}
			(*into)[name] = value
		}
		return nil
	}
}
