package e2b

import (
	"fmt"
	"maps"
	"net/http"
	"slices"
	"strings"

	"github.com/forkd/forkd/core/egress/secret"
	"github.com/forkd/forkd/core/sandbox"
)

const (
	everywhere = "0.0.0.0/0"
	// rulePrefix begins the names of the secrets that stand for a rule's headers.
	rulePrefix = "E2B_RULE_"
)

type network struct {
	AllowOut           []string          `json:"allowOut,omitempty"`
	DenyOut            []string          `json:"denyOut,omitempty"`
	Rules              map[string][]rule `json:"rules,omitempty"`
	AllowPublicTraffic *bool             `json:"allowPublicTraffic,omitempty"`
	MaskRequestHost    string            `json:"maskRequestHost,omitempty"`
	EgressProxy        any               `json:"egressProxy,omitempty"`
}

type rule struct {
	Transform struct {
		Headers map[string]string `json:"headers"`
	} `json:"transform"`
}

type networkUpdate struct {
	network
	AllowInternetAccess *bool `json:"allow_internet_access"`
}

// settings turns E2B's policy, in which allowing wins, into core's, in which denying does.
// The SDKs send allowPublicTraffic unasked, so the refusal of that comes with the first request that has no token.
func (n network) settings(internet *bool) (settings sandbox.Settings, err error) {
	switch {
	case n.MaskRequestHost != "" && n.MaskRequestHost != "localhost:${PORT}":
		return settings, unsupported("maskRequestHost: a guest's server always sees localhost:${PORT}")
	case n.EgressProxy != nil:
		return settings, unsupported("egressProxy")
	case slices.Contains(n.AllowOut, everywhere):
		settings.Network = &sandbox.Network{}
	case isOff(internet) || slices.Contains(n.DenyOut, everywhere):
		settings.Network = &sandbox.Network{Allow: append([]string{}, n.AllowOut...)}
	case len(n.AllowOut) > 0 && len(n.DenyOut) > 0:
		return settings, unsupported("allowOut beside a denyOut other than " + everywhere)
	default: // which allows the public internet, and so whatever allowOut could
		settings.Network = &sandbox.Network{Deny: n.DenyOut}
	}
	settings.Secrets = map[string]secret.Plain{}
	for _, host := range slices.Sorted(maps.Keys(n.Rules)) {
		headers := map[string]string{}
		for _, each := range n.Rules[host] {
			for name, value := range each.Transform.Headers {
				headers[http.CanonicalHeaderKey(name)] = value
			}
		}
		for _, name := range slices.Sorted(maps.Keys(headers)) {
			settings.Secrets[fmt.Sprint(rulePrefix, len(settings.Secrets))] = secret.Plain{Value: headers[name], Hosts: []string{host}, Header: name}
		}
	}
	return settings, nil
}

// networkOf leaves out the rules, whose values are secrets.
func networkOf(record sandbox.Record) network {
	described := network{AllowOut: record.Network.Allow, DenyOut: record.Network.Deny, AllowPublicTraffic: new(false)}
	if described.AllowOut != nil {
		described.DenyOut = append([]string{everywhere}, described.DenyOut...)
	}
	return described
}

func (p *controlPlane) setNetwork(r *http.Request, record sandbox.Record, in networkUpdate) (reply, error) {
	settings, err := in.settings(in.AllowInternetAccess)
	for name := range record.Secrets {
		if !strings.HasPrefix(name, rulePrefix) && len(settings.Secrets) > 0 {
			err = unsupported("rules for a sandbox that has secrets of forkd's own")
		} else if !strings.HasPrefix(name, rulePrefix) {
			settings.Secrets = nil // they stay
		}
	}
	if err == nil {
		_, err = p.Engine.Sandboxes.Update(r.Context(), record.ID, settings)
	}
	return noContent, err
}
