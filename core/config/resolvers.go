package config

import (
	"fmt"
	"net/netip"
	"strings"
)

// assignResolvers takes a list, or one value with commas or spaces in it.
func assignResolvers(c *Config, value any) error {
	text := textOf(value)
	if list, isList := value.([]string); isList {
		text = strings.Join(list, ",")
	}
	if text == "none" {
		c.DNS = text
		return nil
	}
	entries := strings.Fields(strings.ReplaceAll(text, ",", " "))
	for _, entry := range entries {
		_, bare := netip.ParseAddr(entry)
		if withPort, err := netip.ParseAddrPort(entry); bare != nil && (err != nil || withPort.Port() == 0) {
			return fmt.Errorf("dns cannot hold %.200q: want an IP address with an optional port, or none alone", entry)
		}
	}
	c.DNS = strings.Join(entries, ",")
	return nil
}
