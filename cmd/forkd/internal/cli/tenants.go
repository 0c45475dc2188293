package cli

import (
	"context"
	"errors"
	"fmt"
	"strconv"
	"strings"

	"github.com/spf13/cobra"

	"github.com/forkd/forkd/bridge/api"
)

const shownOnce = "keep this token: it is not shown again"

func tenantCommand() *cobra.Command {
	cmd := &cobra.Command{
		Use: "tenant", Short: "Manage the daemon's customers: their tokens, quotas and shared snapshots",
	}
	return parentCommand(cmd, tenantCreateCommand(), tenantSetCommand(), tenantListCommand(), tenantDeleteCommand(),
		tokenCommand("token NAME", "Give a tenant another token, and print it", false),
		tokenCommand("rotate NAME", "Replace all a tenant's tokens with a new one, and print it", true),
		tokensCommand(), revokeCommand(),
		shareCommand("share TAG...", "Let every tenant use snapshots, read-only", true),
		shareCommand("unshare TAG...", "Make snapshots private again", false))
}

// limitFlag is a quota: a number, or "none".
type limitFlag[T int | int64 | float64] struct {
	given *T
	none  bool
}

func (*limitFlag[T]) Type() string   { return "number" }
func (*limitFlag[T]) String() string { return "" }

func (f *limitFlag[T]) Set(text string) error {
	if f.given, f.none = nil, text == "none"; f.none {
		return nil
	}
	number, err := strconv.ParseFloat(text, 64)
	if err != nil || !(number >= 0 && number <= 1e15) || float64(T(number)) != number {
		return errors.New(`it is neither "none" nor a number from 0 up; only --max-cpu takes a fraction`)
	}
	f.given = new(T(number))
	return nil
}

// grantFlags say what a tenant may have and reach.
type grantFlags struct {
	sandboxes    limitFlag[int]
	memory, disk limitFlag[int64]
	cpu          limitFlag[float64]
	network      networkFlags
}

func (f *grantFlags) bind(cmd *cobra.Command) {
	flags := cmd.Flags()
	flags.Var(&f.sandboxes, "max-sandboxes", "the most sandboxes that it may have running, or none")
	flags.Var(&f.memory, "max-memory-mib", "the most guest memory of those together, or none")
	flags.Var(&f.disk, "max-disk-mib", "the most that it may store, or none")
	flags.Var(&f.cpu, "max-cpu", "the most CPUs of its sandboxes together, or none")
	f.network.bind(cmd)
}

func (f *grantFlags) patch(current func() (api.Network, error)) (api.TenantPatch, error) {
	network, err := f.network.policy(current)
	patch := api.TenantPatch{Quota: api.Quota{MaxSandboxes: f.sandboxes.given, MaxMemoryMiB: f.memory.given, MaxDiskMiB: f.disk.given, MaxCPU: f.cpu.given}, Network: network}
	for name, none := range map[string]bool{"max_sandboxes": f.sandboxes.none, "max_memory_mib": f.memory.none, "max_disk_mib": f.disk.none, "max_cpu": f.cpu.none} {
		if none {
			patch.Unlimited = append(patch.Unlimited, name)
		}
	}
	return patch, err
}

func tenantCreateCommand() *cobra.Command {
	var flags grantFlags
	cmd := &cobra.Command{
		Use: "create NAME", Short: "Add a tenant, and print its token", Args: cobra.ExactArgs(1),
		Example: "  token=$(forkd tenant create acme --max-sandboxes 50 --max-disk-mib 20480)",
		RunE: withDaemon(func(ctx context.Context, cmd *cobra.Command, daemon connection, args []string) error {
			grant, err := flags.patch(func() (api.Network, error) { return api.Network{}, nil })
			if err != nil {
				return err
			}
			created, err := daemon.CreateTenant(ctx, api.TenantRequest{Name: args[0], Quota: grant.Quota, Network: grant.Network})
			if err != nil {
				return err
			}
			note(shownOnce)
			return printValue(cmd, created, created.Token)
		}),
	}
	flags.bind(cmd)
	return addJSONFlag(cmd)
}

func tenantSetCommand() *cobra.Command {
	var flags grantFlags
	var clearNetwork bool
	cmd := &cobra.Command{
		Use: "set NAME", Short: "Change a tenant's quota or network policy", Args: cobra.ExactArgs(1),
		RunE: withDaemon(func(ctx context.Context, cmd *cobra.Command, daemon connection, args []string) error {
			patch, err := flags.patch(func() (api.Network, error) {
				current, err := daemon.Tenant(ctx, args[0])
				return current.Network, err
			})
			if err != nil {
				return err
			}
			if clearNetwork {
				patch.Network = &api.Network{}
			}
			updated, err := daemon.UpdateTenant(ctx, args[0], patch)
			if err != nil {
				return err
			}
			return printValue(cmd, updated, updated.Name)
		}),
	}
	flags.bind(cmd)
	bindClearNetwork(cmd, &clearNetwork)
	cmd.MarkFlagsOneRequired("max-sandboxes", "max-memory-mib", "max-disk-mib", "max-cpu", "allow", "deny", "offline", "clear-network")
	return addJSONFlag(cmd)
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
	return tableCommand(cmd, func(ctx context.Context, daemon connection, _ []string) ([]api.Tenant, error) {
		return daemon.Tenants(ctx)
	}, "NAME RUNNING PAUSED QUEUED MEMORY_MIB CPU DISK_MIB TOKENS AGE", func(t api.Tenant) []any {
		return []any{
			t.Name, outOf(t.Usage.Sandboxes, t.MaxSandboxes), t.Usage.Paused, t.Usage.Queued, outOf(t.Usage.MemoryMiB, t.MaxMemoryMiB),
			outOf(t.Usage.CPU, t.MaxCPU), outOf(t.Usage.DiskBytes>>20, t.MaxDiskMiB), len(t.Tokens), age(t.CreatedAtUnix),
		}
	})
}

func tenantDeleteCommand() *cobra.Command {
	return &cobra.Command{
		Use: "delete NAME...", Aliases: []string{"rm"}, Short: "Delete tenants, and erase all that they own", Args: cobra.MinimumNArgs(1),
		RunE: withDaemon(func(ctx context.Context, _ *cobra.Command, daemon connection, names []string) error {
			return forEach(names, func(_ int, name string) error { return daemon.DeleteTenant(ctx, name) })
		}),
	}
}

func tokenCommand(use, short string, revokeOthers bool) *cobra.Command {
	cmd := &cobra.Command{
		Use: use, Short: short, Args: cobra.ExactArgs(1),
	}
	return valueCommand(cmd, func(ctx context.Context, daemon connection, args []string) (api.Token, error) {
		return daemon.IssueToken(ctx, args[0], api.TokenRequest{RevokeOthers: revokeOthers})
	}, func(issued api.Token) string {
		note(shownOnce)
		return issued.Token
	})
}

func tokensCommand() *cobra.Command {
	cmd := &cobra.Command{
		Use: "tokens NAME", Short: "List the ids of a tenant's tokens", Args: cobra.ExactArgs(1),
	}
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
	cmd := &cobra.Command{
		Use: "capacity", Short: "Say what is free, on the host and within your quota", Args: cobra.NoArgs,
	}
	return valueCommand(cmd, func(ctx context.Context, daemon connection, _ []string) (api.Capacity, error) {
		return daemon.Capacity(ctx)
	}, func(free api.Capacity) string {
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
