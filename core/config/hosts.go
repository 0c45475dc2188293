package config

import (
	"errors"
	"regexp"
	"strings"
)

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
