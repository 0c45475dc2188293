package config

import (
	"fmt"
	"regexp"
	"strings"
)

const pluginSettingName = `(?:hypervisor|memory|storage|network)\.` + namePattern + `\.[\w.-]+`

var (
	pluginSettingStart = regexp.MustCompile(`^(` + pluginSettingName + `)\s*=\s*`)
	// A comma separates entries only where a new one follows, so that values may hold commas too.
	separatingComma = regexp.MustCompile(`,([ \t]*` + pluginSettingName + `[ \t]*=)`)
	nonBlankLine    = regexp.MustCompile(`\S.*`)
)

func assignPluginSettings(c *Config, value any) error {
	entries, isList := value.([]string)
	if text := textOf(value); !isList && text != "" {
		entries = nonBlankLine.FindAllString(separatingComma.ReplaceAllString(text, "\n$1"), -1)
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
