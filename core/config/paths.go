package config

import (
	"errors"
	"fmt"
	"os"
	"os/user"
	"path/filepath"
	"regexp"
	"strings"
	"unicode"
)

var (
	shellVariable = regexp.MustCompile(`(^|/)\$[A-Za-z_]|\$\{`)
	windowsPath   = regexp.MustCompile(`^[A-Za-z]:[/\\]|\\`)
)

// DefaultDataDir returns /var/lib/forkd for root. For others it is forkd under
// $XDG_DATA_HOME or ~/.local/share, or "" for a user who has neither.
func DefaultDataDir() string { return dataDirOf(os.Geteuid()) }

func dataDirOf(uid int) string {
	if uid == 0 {
		return "/var/lib/forkd"
	}
	if base := os.Getenv("XDG_DATA_HOME"); filepath.IsAbs(base) {
		return filepath.Join(base, "forkd")
	}
	home, err := homeOf("")
	if err != nil {
		return ""
	}
	return filepath.Join(home, ".local", "share", "forkd")
}

// homeOf returns a user's home directory; the name "" is the present user.
func homeOf(name string) (string, error) {
	lookup := func() (*user.User, error) { return user.Lookup(name) }
	if name == "" {
		if home := os.Getenv("HOME"); filepath.IsAbs(home) {
			return home, nil
		}
		lookup = user.Current
	}
	account, err := lookup()
	if err != nil || !filepath.IsAbs(account.HomeDir) {
		return "", fmt.Errorf("~%s has no home directory: write the path in full", name)
	}
	return account.HomeDir, nil
}

func parsePath(text string) (string, error) { return resolvePath(text, ".") }

// resolvePath expands ~ and makes text absolute. It refuses what would be a
// legal name on Linux but is surely not the one meant.
func resolvePath(text, base string) (string, error) {
	switch {
	case strings.ContainsFunc(text, unicode.IsControl), windowsPath.MatchString(text):
		return "", errors.New("want a Linux path, with no drive letter, backslash or control character")
	case shellVariable.MatchString(text):
		return "", errors.New("variables are not expanded: write the path in full, or start it with ~")
	case strings.HasPrefix(text, "~"):
		name, rest, _ := strings.Cut(text[1:], "/")
		home, err := homeOf(name)
		return filepath.Join(home, rest), err
	case filepath.IsAbs(text):
		return filepath.Clean(text), nil
	}
	return filepath.Abs(filepath.Join(base, text))
}
