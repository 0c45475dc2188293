package config

import (
	"fmt"
	"regexp"
	"strings"
)

var pluginSettingStart = regexp.MustCompile(`^\s*((?:hypervisor|memory|storage|network)\.` + namePattern + `\.[\w.-]+)\s*=\s*`)

func assignPluginSettings(c *Config, value any) error {
	entries, isList := value.([]string)
	if text := textOf(value); !isList && text != "" {
		entries = splitPluginSettings(text)
	}
	seen := map[string]bool{}
	for _, entry := range entries {
		entry = textOf(entry)
		start := pluginSettingStart.FindStringSubmatch(entry)
		if start == nil {
			// The part after = may be a secret.
			name, _, _ := strings.Cut(entry, "=")
			return fmt.Errorf("%s cannot hold %.200q: want KIND.NAME.key=value, where KIND is hypervisor, memory, storage or network",
				pluginSettingsKey, name)
		}
		name := start[1]
		if seen[name] {
			return fmt.Errorf("%s sets %s twice", pluginSettingsKey, name)
		}
		seen[name] = true
		c.PluginSettings = append(c.PluginSettings, name+"="+entry[len(start[0]):])
	}
	return nil
}

// splitPluginSettings splits at line ends, and at each comma that a new entry
// follows, so that values may hold commas too.
func splitPluginSettings(text string) (entries []string) {
	for line := range strings.Lines(text) {
		if line = strings.TrimSpace(line); line == "" {
			continue
		}
		start := 0
		for i := range len(line) {
			if line[i] == ',' && pluginSettingStart.MatchString(line[i+1:]) {
				entries, start = append(entries, line[start:i]), i+1
			}
		}
		entries = append(entries, line[start:])
	}
	return entries
}
