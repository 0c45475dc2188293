// Package secret keeps values that a guest may use and never see. The guest
// has a placeholder, and the network backend swaps it in HTTPS requests.
// No error from this package quotes a value.
package secret

import (
	"maps"
	"regexp"
	"slices"
	"strings"
	"unicode"

	"golang.org/x/net/http/httpguts"

	"github.com/forkd/forkd/core/egress/policy"
	"github.com/forkd/forkd/core/errdefs"
	"github.com/forkd/forkd/core/guest"
)

const maxSecrets, maxHosts, maxValueBytes = 64, 64, 8 << 10

var variableName = regexp.MustCompile(`^[A-Za-z_][A-Za-z0-9_]{0,127}$`)

// Plain is a secret as its owner gives it.
type Plain struct {
	Value string
	Hosts []string
	// Header, if set, is given the value in every request to the hosts.
	Header string
}

// Sealed is a secret as it is stored. Only the Vault that sealed it can open it.
type Sealed struct {
	Value  []byte   `json:"sealed"`
	Hosts  []string `json:"hosts"`
	Header string   `json:"header,omitempty"`
}

// Set is a sandbox's secrets by name. It is replaced, and never changed.
type Set map[string]Sealed

// Placeholder is what the guest has in place of a value. It follows from the name alone,
// so a process that has read it carries on through a fork or a new value.
func Placeholder(name string) string { return "forkd-" + name + "-placeholder" }

// Env lays the placeholders over NAME=value entries, and points programs
// that have roots of their own at the ones that Trust adds to.
func (s Set) Env(base []string) []string {
	if len(s) == 0 {
		return base
	}
	added := map[string]string{}
	for _, variable := range trustVariables {
		if lookup(base, variable) == "" {
			added[variable] = mainBundle
		}
	}
	for name := range s {
		added[name] = Placeholder(name)
	}
	return guest.MergeEnv(base, added)
}

func lookup(env []string, name string) string {
	for _, entry := range env {
		if value, ok := strings.CutPrefix(entry, name+"="); ok {
			return value
		}
	}
	return ""
}

func check(secrets map[string]Plain) error {
	if len(secrets) > maxSecrets {
		return errdefs.Invalid.Errorf("secrets: %d are given, and the limit is %d", len(secrets), maxSecrets)
	}
	for _, name := range slices.Sorted(maps.Keys(secrets)) {
		if !variableName.MatchString(name) {
			if before, _, found := strings.Cut(name, "="); found { // what follows may be the value
				name = before + "=…"
			}
			return errdefs.Invalid.Errorf("secrets: %.60q is not a variable's name: up to 128 letters, digits and \"_\", not starting with a digit", name)
		}
		if err := secrets[name].check(); err != nil {
			return errdefs.Invalid.Errorf("secrets.%s: %w", name, err)
		}
	}
	return nil
}

func (p Plain) check() error {
	switch {
	case p.Value == "":
		return errdefs.Invalid.Errorf("its value is missing")
	case len(p.Value) > maxValueBytes:
		return errdefs.Invalid.Errorf("its value is over the limit of %d bytes", maxValueBytes)
	case strings.ContainsFunc(p.Value, unicode.IsControl) || p.Value != strings.TrimSpace(p.Value):
		return errdefs.Invalid.Errorf("its value has a line break, another control character, or a space at one end, which a header cannot carry")
	case p.Header != "" && !httpguts.ValidHeaderFieldName(p.Header):
		return errdefs.Invalid.Errorf("%.60q is not the name of a header", p.Header)
	case len(p.Hosts) == 0 || len(p.Hosts) > maxHosts:
		return errdefs.Invalid.Errorf("hosts must name from 1 to %d hosts that may receive it", maxHosts)
	}
	for i, host := range p.Hosts {
		entry, err := policy.ParseEntry(host)
		switch {
		case err == nil && entry.Host != "":
		case strings.Contains(host, p.Value) || strings.Contains(host, "@"):
			return errdefs.Invalid.Errorf("hosts: entry %d is not a host name, and is not quoted because it may hold a credential", i+1)
		case err != nil:
			return errdefs.Invalid.Errorf("hosts: %w", err)
		default:
			return errdefs.Invalid.Errorf("hosts: the entry %q is an address, and a secret goes only to a name that its server has a certificate for", host)
		}
	}
	return nil
}
