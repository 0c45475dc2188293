package cli

import (
	"context"
	"os"
	"strings"

	"github.com/spf13/cobra"

	"github.com/forkd/forkd/bridge/api"
)

// egressFlags say where a sandbox may go, and with which secrets.
type egressFlags struct {
	allow, deny []string
	offline     bool
	secrets     secretsFlag
}

func (f *egressFlags) bind(cmd *cobra.Command) {
	flags := cmd.Flags()
	flags.StringSliceVar(&f.allow, "allow", nil, "reach only these: host, *.host or CIDR, with an optional :port")
	flags.StringSliceVar(&f.deny, "deny", nil, "never reach these; it wins over --allow")
	flags.BoolVar(&f.offline, "offline", false, "reach nothing, DNS included")
	flags.Var(&f.secrets, "secret", "let it send the variable NAME from here to these hosts, and never see it")
}

// options keeps the list that is not given from the sandbox id, if there is one, so that --deny never widens a policy.
func (f *egressFlags) options(ctx context.Context, daemon connection, id string) (*api.Network, map[string]api.Secret, error) {
	switch {
	case f.secrets.err != nil:
		return nil, nil, f.secrets.err
	case f.offline && len(f.allow) > 0:
		return nil, nil, usageError("give either --offline or --allow")
	case !f.offline && f.allow == nil && f.deny == nil:
		return nil, f.secrets.given, nil
	}
	var current api.Sandbox
	var err error
	if id != "" {
		current, err = daemon.Sandbox(ctx, id)
	}
	network := &current.Network
	if f.offline || f.allow != nil {
		network.Allow = append([]string{}, f.allow...)
	}
	if f.deny != nil {
		network.Deny = f.deny
	}
	return network, f.secrets.given, err
}

// secretsFlag keeps its error for later, since the flag parser's would quote the argument.
type secretsFlag struct {
	given map[string]api.Secret
	err   error
}

func (*secretsFlag) Type() string   { return "NAME@host,…" }
func (*secretsFlag) String() string { return "" }

func (f *secretsFlag) Set(text string) error {
	name, hosts, _ := strings.Cut(text, "@")
	secret, repeated := f.given[name]
	if !repeated {
		secret.Value = os.Getenv(name)
	}
	if secret.Value == "" || hosts == "" {
		f.err = usageError("--secret takes NAME@host,… where NAME is a variable that is exported and holds the value; " +
			"what was given is not quoted, in case it is the value itself")
		return nil
	}
	if f.given == nil {
		f.given = map[string]api.Secret{}
	}
	secret.Hosts = append(secret.Hosts, strings.Split(hosts, ",")...)
	f.given[name] = secret
	return os.Unsetenv(name) // or a daemon that this command starts would inherit it
}
