package cli

import (
	"context"
	"fmt"
	"net"
	"strconv"
	"strings"

	"github.com/spf13/cobra"

	"github.com/forkd/forkd/core/base/relay"
)

// forwarding is a local address that leads to a guest's port.
type forwarding struct {
	Address string `json:"address"`
	Port    int    `json:"port"`
}

func parseForwarding(text string) (forwarding, error) {
	local, remote := text, text
	if at := strings.LastIndex(text, ":"); at >= 0 {
		local, remote = text[:at], text[at+1:]
	}
	if !strings.Contains(local, ":") {
		local = "127.0.0.1:" + local
	}
	port, err := strconv.ParseUint(remote, 10, 16)
	if _, localPort, splitErr := net.SplitHostPort(local); err != nil || port == 0 || splitErr != nil || strings.Trim(localPort, "0123456789") != "" {
		return forwarding{}, usageError("%q is not PORT, LOCAL:PORT or ADDRESS:LOCAL:PORT, with ports up to 65535", text)
	}
	return forwarding{local, int(port)}, nil
}

func forwardCommand() *cobra.Command {
	return addJSONFlag(&cobra.Command{
		Use: "forward ID [[ADDRESS:]LOCAL:]PORT...", Short: "Bring a sandbox's TCP ports to this machine, until Ctrl-C", Args: cobra.MinimumNArgs(2),
		RunE: withDaemon(func(ctx context.Context, cmd *cobra.Command, daemon connection, args []string) error {
			id := args[0]
			if _, err := daemon.Sandbox(ctx, id); err != nil {
				return err
			}
			var forwardings []forwarding
			for _, text := range args[1:] {
				wanted, err := parseForwarding(text)
				if err != nil {
					return err
				}
				listener, err := net.Listen("tcp", wanted.Address)
				if err != nil {
					return fmt.Errorf("%w; choose another local port, as in 0:%d", err, wanted.Port)
				}
				forwardings = append(forwardings, forwarding{listener.Addr().String(), wanted.Port})
				go relay.Serve(ctx, listener, func(conn relay.Conn) {
					if tunnel, err := daemon.Dial(ctx, id, wanted.Port); err == nil {
						_ = relay.Join(ctx, conn, tunnel)
					} else {
						note(plainText(err.Error(), ""))
						relay.Reset(conn)
					}
				})
			}
			if err := printTable(cmd, forwardings, "ADDRESS PORT", func(f forwarding) []any { return []any{f.Address, f.Port} }); err != nil {
				return err
			}
			<-ctx.Done()
			return ctx.Err()
		}),
	})
}
