package config

import (
	"errors"
	"fmt"
	"math"
	"net"
	"net/netip"
	"net/url"
	"path"
	"regexp"
	"strconv"
	"strings"

	"github.com/forkd/forkd/core/config/document"
)

const namePattern = `[a-z0-9][a-z0-9_-]*`

var (
	nameShape = regexp.MustCompile(`^` + namePattern + `$`)
	// A host name has a letter, which tells it from a mistyped IP address.
	hostShape = regexp.MustCompile(`^[\w.-]*[A-Za-z][\w.-]*$`)
)

func countFrom(least int) func(string) (int, error) {
	return func(text string) (int, error) { return document.Count(text, least, math.MaxInt32) }
}

// AutoPool is the PoolSize under which each snapshot's pool follows the demand for it.
const AutoPool = -1

func parsePoolSize(text string) (int, error) {
	if strings.EqualFold(text, "auto") {
		return AutoPool, nil
	}
	size, err := countFrom(0)(text)
	if err != nil {
		err = fmt.Errorf("%w, or auto", err)
	}
	return size, err
}

// parseFirstID keeps clear of the system's ids, and of those that some programs take for negative.
func parseFirstID(text string) (uint32, error) {
	id, err := document.Count(text, 1000, math.MaxInt32-JailIDs)
	return uint32(id), err
}

// parseThreads leaves room for a VMM's CPUs and its workers for disks, and stays within what a cgroup takes.
func parseThreads(text string) (int, error) { return document.Count(text, 128, 1<<22) }

func sizeFrom(least int64) func(string) (int64, error) {
	return func(text string) (int64, error) { return document.Size(text, least) }
}

func parseListen(text string) (string, error) {
	address := strings.TrimSuffix(strings.TrimPrefix(text, "http://"), "/")
	if !strings.Contains(address, ":") {
		address = "127.0.0.1:" + address
	}
	host, portText, splitErr := net.SplitHostPort(address)
	port, portErr := strconv.ParseUint(portText, 10, 16)
	_, ipErr := netip.ParseAddr(host)
	if splitErr != nil || portErr != nil || (ipErr != nil && host != "" && !hostShape.MatchString(host)) {
		return "", errors.New("want a port from 0 to 65535, or host:port as in 127.0.0.1:8889 or [::1]:8889")
	}
	return net.JoinHostPort(host, strconv.FormatUint(port, 10)), nil
}

func parseName(text string) (string, error) {
	name := strings.ToLower(text)
	if !nameShape.MatchString(name) {
		return "", errors.New("want a backend's name: a letter or digit, then letters, digits, - and _")
	}
	return name, nil
}

func parseSwitch(text string) (*bool, error) {
	switch strings.ToLower(text) {
	case "true", "yes", "y", "on", "1":
		return new(true), nil
	case "false", "no", "n", "off", "0":
		return new(false), nil
	}
	return nil, errors.New("want true or false")
}

func parseURL(text string) (string, error) {
	parsed, err := url.Parse(text)
	if err != nil || parsed.Host == "" || (parsed.Scheme != "http" && parsed.Scheme != "https") || strings.ContainsAny(text, " ?#") {
		return "", errors.New("want an http:// or https:// URL with no spaces, query or fragment")
	}
	return strings.TrimRight(parsed.String(), "/"), nil
}

func parseLogLevel(text string) (string, error) {
	switch level := strings.ToLower(text); level {
	case "debug", "info", "warn", "error":
		return level, nil
	case "warning":
		return "warn", nil
	}
	return "", errors.New("want debug, info, warn or error")
}

var domainPattern = regexp.MustCompile(`^[a-z0-9-]+(\.[a-z0-9-]+)*$`)

func parseDomain(text string) (string, error) {
	domain := strings.Trim(strings.TrimPrefix(strings.ToLower(text), "*"), ".")
	if !domainPattern.MatchString(domain) {
		return "", errors.New("it takes a name such as example.com, with no scheme or port")
	}
	return domain, nil
}

func parseHosts(text string) (hosts []string, err error) {
	for _, entry := range strings.FieldsFunc(text, func(r rune) bool { return r == ',' || r == ' ' }) {
		host, err := parseDomain(entry)
		if err != nil {
			return nil, err
		}
		hosts = append(hosts, host)
	}
	return hosts, nil
}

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

func parseCgroup(text string) (string, error) {
	group := path.Clean(text)
	if !path.IsAbs(group) || group == "/" || strings.HasPrefix(group, "/sys/fs/cgroup") {
		return "", errors.New("give a path from the root of the cgroups, such as /forkd")
	}
	return group, nil
}
