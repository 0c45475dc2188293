package cli

import (
	"cmp"
	"context"
	"os"
	"strings"

	"github.com/spf13/cobra"

	"github.com/forkd/forkd/bridge/api"
	"github.com/forkd/forkd/bridge/client"
)

// networkFlags say where guests may go.
type networkFlags struct {
	allow, deny []string
	offline     bool
}

func (f *networkFlags) bind(cmd *cobra.Command) {
	flags := cmd.Flags()
	flags.StringSliceVar(&f.allow, "allow", nil, "reach only these: host, *.host or CIDR, with an optional :port")
	flags.StringSliceVar(&f.deny, "deny", nil, "never reach these; it wins over --allow")
	flags.BoolVar(&f.offline, "offline", false, "reach nothing, DNS included")
}

// bindClearNetwork follows the bind of networkFlags.
func bindClearNetwork(cmd *cobra.Command, wanted *bool) {
	cmd.Flags().BoolVar(wanted, "clear-network", false, "go back to the default policy, the public internet")
	for _, name := range []string{"allow", "deny", "offline"} {
		cmd.MarkFlagsMutuallyExclusive(name, "clear-network")
	}
}

// policy keeps the current list where none is given, so that --deny never widens a policy.
func (f *networkFlags) policy(current func() (api.Network, error)) (*api.Network, error) {
	switch {
	case f.offline && len(f.allow) > 0:
		return nil, usageError("give either --offline or --allow")
	case !f.offline && f.allow == nil && f.deny == nil:
		return nil, nil
	}
	network, err := current()
	if f.offline || f.allow != nil {
		network.Allow = append([]string{}, f.allow...)
	}
	if f.deny != nil {
		network.Deny = f.deny
	}
	return &network, err
}

// egressFlags say where a sandbox may go, and with which secrets.
type egressFlags struct {
	network networkFlags
	secrets secretsFlag
}

func (f *egressFlags) bind(cmd *cobra.Command) {
	f.network.bind(cmd)
	cmd.Flags().Var(&f.secrets, "secret", "let it send the variable NAME from here to these hosts, and never see it")
}

// options starts from the policy of the sandbox id, if there is one.
func (f *egressFlags) options(ctx context.Context, daemon connection, id string) (*api.Network, map[string]api.Secret, error) {
	if f.secrets.err != nil {
		return nil, nil, f.secrets.err
	}
	network, err := f.network.policy(func() (api.Network, error) {
		if id == "" {
			return api.Network{}, nil
		}
		current, err := daemon.Sandbox(ctx, id)
		return current.Network, err
	})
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

func denialsCommand() *cobra.Command {
	cmd := command("denials ID", "List what a sandbox's network policy has refused lately")
	return tableCommand(cmd, oneArg((*client.Client).Denials), "AGE PROTOCOL DESTINATION NAME COUNT REASON", func(d api.Denial) []any {
		return []any{age(int64(d.AtUnix)), d.Protocol, cmp.Or(d.Destination, "-"), cmp.Or(d.Name, "-"), d.Count, d.Reason}
	})
}
