package config

import (
	"fmt"
	"regexp"
	"strings"
)

const mirrorsKey = "registry_mirrors"

var mirrorEntry = regexp.MustCompile(`^([\w.:-]+)\s*=\s*((?:https?://)?[\w.:\[\]-]+(?:/[\w./-]*)?)$`)

func assignMirrors(c *Config, value any) error {
	entries, isList := value.([]string)
	if text := textOf(value); !isList && text != "" {
		entries = strings.Split(text, ",")
	}
	for i, entry := range entries {
		parts := mirrorEntry.FindStringSubmatch(textOf(entry))
		if parts == nil {
			return fmt.Errorf("%s: entry %d is not a registry and its mirror's address, as in docker.io=https://mirror.example. A password belongs in Docker's config.json", mirrorsKey, i+1)
		} else if c.RegistryMirrors[parts[1]] != "" {
			return fmt.Errorf("%s has %s twice", mirrorsKey, parts[1])
		} else if c.RegistryMirrors == nil {
			c.RegistryMirrors = map[string]string{}
		}
		c.RegistryMirrors[parts[1]] = parts[2]
	}
	return nil
}
