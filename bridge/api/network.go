package api

// Network is a sandbox's policy. An entry is "host", "*.host", an address or a CIDR, with an optional ":port".
type Network struct {
	// Allow is left out if it is nil, and an empty list is sent.
	Allow []string `json:"allow,omitzero" doc:"The whole list, so [] is offline. Without it, the public internet"`
	Deny  []string `json:"deny,omitzero" doc:"Wins over allow"`
}

// Secret is a value that the host puts into HTTPS requests in place of the guest's placeholder.
type Secret struct {
	Value string   `json:"value" writeOnly:"true" doc:"It is never shown again"`
	Hosts []string `json:"hosts" nullable:"false" doc:"Who may receive it: host or *.host, with an optional :port"`
}

// SecretUse is all that is shown of a Secret.
type SecretUse struct {
	Hosts []string `json:"hosts" nullable:"false"`
}

// Denial is something that a sandbox's policy refused.
type Denial struct {
	AtUnix      float64 `json:"at_unix" doc:"When it last happened"`
	Protocol    string  `json:"protocol" doc:"tcp, udp, icmp or dns"`
	Destination string  `json:"destination" doc:"An address, with a port for TCP and UDP. Empty for DNS"`
	Name        string  `json:"name" doc:"The name that the guest looked up, if any"`
	Reason      string  `json:"reason"`
	Count       int64   `json:"count"`
}
