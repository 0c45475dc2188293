package cli

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"strconv"
	"strings"

	"github.com/spf13/cobra"

	"github.com/forkd/forkd/bridge/api"
	"github.com/forkd/forkd/bridge/client"
)

func shownOnce(token string) string {
	note("keep this token: it is not shown again")
	return token
}

func tenantCommand() *cobra.Command {
	cmd := &cobra.Command{
		Use: "tenant", Short: "Manage the daemon's customers: their tokens, quotas and shared snapshots",
	}
	remove := eachCommand(&cobra.Command{Use: "delete NAME...", Aliases: []string{"rm"}, Short: "Delete tenants, and erase all that they own"}, (*client.Client).DeleteTenant)
	return parentCommand(cmd, tenantCreateCommand(), tenantSetCommand(), tenantListCommand(), remove,
		tokenCommand("token NAME", "Give a tenant another token, and print it", false),
		tokenCommand("rotate NAME", "Replace all a tenant's tokens with a new one, and print it", true),
		tokensCommand(), revokeCommand(),
		shareCommand("share TAG...", "Let every tenant use snapshots, read-only", true),
		shareCommand("unshare TAG...", "Make snapshots private again", false))
}

// quotaFlag takes a number, or "none", which lists the quota's name in unlimited.
func quotaFlag[T int | int64 | float64](into **T, name string, unlimited *[]string) flagValue {
	return flagValue{"number", func(text string) error {
		*unlimited = slices.DeleteFunc(*unlimited, func(other string) bool { return other == name })
		if text == "none" {
			*into, *unlimited = nil, append(*unlimited, name)
			return nil
		}
		number, err := strconv.ParseFloat(text, 64)
		if err != nil || !(number >= 0 && number <= 1e15) || float64(T(number)) != number {
			return errors.New(`it is neither "none" nor a number from 0 up; only --max-cpu takes a fraction`)
		}
		*into = new(T(number))
		return nil
	}}
}

// bindGrant adds the flags that say what a tenant may have and reach.
func bindGrant(cmd *cobra.Command, grant *api.TenantPatch, network *networkFlags) {
	flags := cmd.Flags()
	flags.Var(quotaFlag(&grant.MaxSandboxes, "max_sandboxes", &grant.Unlimited), "max-sandboxes", "the most sandboxes that it may have running, or none")
	flags.Var(quotaFlag(&grant.MaxMemoryMiB, "max_memory_mib", &grant.Unlimited), "max-memory-mib", "the most guest memory of those together, or none")
	flags.Var(quotaFlag(&grant.MaxDiskMiB, "max_disk_mib", &grant.Unlimited), "max-disk-mib", "the most that it may store, or none")
	flags.Var(quotaFlag(&grant.MaxCPU, "max_cpu", &grant.Unlimited), "max-cpu", "the most CPUs of its sandboxes together, or none")
	network.bind(cmd)
}

func tenantCreateCommand() *cobra.Command {
	var grant api.TenantPatch
	var network networkFlags
	cmd := &cobra.Command{
		Use: "create NAME", Short: "Add a tenant, and print its token", Args: cobra.ExactArgs(1),
	}
	bindGrant(cmd, &grant, &network)
	return valueCommand(cmd, func(ctx context.Context, daemon connection, args []string) (api.Tenant, error) {
		policy, err := network.policy(func() (api.Network, error) { return api.Network{}, nil })
		if err != nil {
			return api.Tenant{}, err
		}
		return daemon.CreateTenant(ctx, api.TenantRequest{Name: args[0], Quota: grant.Quota, Network: policy})
	}, func(created api.Tenant) string { return shownOnce(created.Token) })
}

func tenantSetCommand() *cobra.Command {
	var grant api.TenantPatch
	var network networkFlags
	var clearNetwork bool
	cmd := command("set NAME", "Change a tenant's quota or network policy")
	bindGrant(cmd, &grant, &network)
	bindClearNetwork(cmd, &clearNetwork)
	cmd.MarkFlagsOneRequired("max-sandboxes", "max-memory-mib", "max-disk-mib", "max-cpu", "allow", "deny", "offline", "clear-network")
	return valueCommand(cmd, func(ctx context.Context, daemon connection, args []string) (_ api.Tenant, err error) {
		grant.Network, err = network.policy(func() (api.Network, error) {
			current, err := daemon.Tenant(ctx, args[0])
			return current.Network, err
		})
		if err != nil {
			return api.Tenant{}, err
		}
		if clearNetwork {
			grant.Network = &api.Network{}
		}
		return daemon.UpdateTenant(ctx, args[0], grant)
	}, func(updated api.Tenant) string { return updated.Name })
}

// outOf shows a use with its limit, if there is one.
func outOf[T any](used T, limit *T) string {
	if limit == nil {
		return fmt.Sprint(used)
	}
	return fmt.Sprint(used, "/", *limit)
}

func tenantListCommand() *cobra.Command {
	cmd := &cobra.Command{
		Use: "list", Aliases: []string{"ls"}, Short: "List tenants, with their usage and quotas", Args: cobra.NoArgs,
	}
	return tableCommand(cmd, noArgs((*client.Client).Tenants), "NAME RUNNING PAUSED QUEUED MEMORY_MIB CPU DISK_MIB TOKENS AGE", func(t api.Tenant) []any {
		return []any{
			t.Name, outOf(t.Usage.Sandboxes, t.MaxSandboxes), t.Usage.Paused, t.Usage.Queued, outOf(t.Usage.MemoryMiB, t.MaxMemoryMiB),
			outOf(t.Usage.CPU, t.MaxCPU), outOf(t.Usage.DiskBytes>>20, t.MaxDiskMiB), len(t.Tokens), age(t.CreatedAtUnix),
		}
	})
}

func tokenCommand(use, short string, revokeOthers bool) *cobra.Command {
	cmd := &cobra.Command{
		Use: use, Short: short, Args: cobra.ExactArgs(1),
	}
	return valueCommand(cmd, func(ctx context.Context, daemon connection, args []string) (api.Token, error) {
		return daemon.IssueToken(ctx, args[0], api.TokenRequest{RevokeOthers: revokeOthers})
	}, func(issued api.Token) string { return shownOnce(issued.Token) })
}

func tokensCommand() *cobra.Command {
	cmd := command("tokens NAME", "List the ids of a tenant's tokens")
	return tableCommand(cmd, func(ctx context.Context, daemon connection, args []string) ([]api.Token, error) {
		found, err := daemon.Tenant(ctx, args[0])
		return found.Tokens, err
	}, "TOKEN_ID AGE", func(t api.Token) []any { return []any{t.ID, age(t.CreatedAtUnix)} })
}

func revokeCommand() *cobra.Command {
	return &cobra.Command{
		Use: "revoke NAME TOKEN_ID...", Short: "Revoke tokens, and end their calls", Args: cobra.MinimumNArgs(2),
		RunE: withDaemon(func(ctx context.Context, _ *cobra.Command, daemon connection, args []string) error {
			return forEach(args[1:], func(_ int, id string) error { return daemon.RevokeToken(ctx, args[0], id) })
		}),
	}
}

func shareCommand(use, short string, shared bool) *cobra.Command {
	return &cobra.Command{
		Use: use, Short: short, Args: cobra.MinimumNArgs(1),
		RunE: withDaemon(func(ctx context.Context, _ *cobra.Command, daemon connection, tags []string) error {
			return forEach(tags, func(_ int, tag string) error {
				_, err := daemon.ShareSnapshot(ctx, tag, shared)
				return err
			})
		}),
	}
}

func capacityCommand() *cobra.Command {
	cmd := command("capacity", "Say what is free, on the host and within your quota")
	return valueCommand(cmd, noArgs((*client.Client).Capacity), func(free api.Capacity) string {
		host, own := free.Host, free.Tenant
		return strings.Join([]string{
			fmt.Sprintf("host:  %s sandboxes, %d MiB of memory, %d MiB of disk", orAny(host.FreeSandboxes), host.FreeMemoryMiB, host.FreeDiskMiB),
			fmt.Sprintf("quota: %s sandboxes, %s MiB of memory, %s MiB of disk, %s CPUs", orAny(own.FreeSandboxes), orAny(own.FreeMemoryMiB), orAny(own.FreeDiskMiB), orAny(own.FreeCPU)),
		}, "\n")
	})
}

func orAny[T any](free *T) string {
	if free == nil {
		return "unlimited"
	}
	return fmt.Sprint(*free)
}
