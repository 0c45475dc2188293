package rest

import (
	"net/http"

	"github.com/forkd/forkd/bridge/api"
	"github.com/forkd/forkd/core/egress/secret"
	"github.com/forkd/forkd/core/sandbox"
)

func addNetworkRoutes(m *mux, local *sandbox.Manager) {
	registerJSON(m, route{"list-denials", http.MethodGet, sandboxPath + "/network/denials", "List what a sandbox's policy has refused lately", 0}, answering[sandboxInput](local.Denials, each(encodeDenial)))
}

func encodeDenial(d sandbox.Denial) api.Denial {
	return api.Denial{AtUnix: unixSeconds(d.At), Protocol: d.Protocol, Destination: d.Destination, Name: d.Name, Reason: d.Reason, Count: d.Count}
}

// decodeSecrets keeps nil, which changes nothing, apart from an empty map, which removes all.
func decodeSecrets(given map[string]api.Secret) map[string]secret.Plain {
	if given == nil {
		return nil
	}
	secrets := map[string]secret.Plain{}
	for name, plain := range given {
		secrets[name] = secret.Plain{Value: plain.Value, Hosts: plain.Hosts}
	}
	return secrets
}

func encodeSecrets(set secret.Set) map[string]api.SecretUse {
	uses := map[string]api.SecretUse{}
	for name, sealed := range set {
		uses[name] = api.SecretUse{Hosts: sealed.Hosts}
	}
	return uses
}
