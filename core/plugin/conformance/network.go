package conformance

import (
	"errors"
	"testing"

	"github.com/stretchr/testify/require"
	"google.golang.org/protobuf/proto"

	"github.com/forkd/forkd/core/errdefs"
	"github.com/forkd/forkd/core/plugin"
	"github.com/forkd/forkd/core/plugin/network"
)

// Network tests a network backend. It sends no packets.
func Network(t *testing.T, spec plugin.Spec) {
	client, crash := start(t, network.Kind, spec)
	ctx := t.Context()
	info := got(client.Probe(ctx, &network.ProbeRequest{})).ok(t)
	require.NotZero(t, info.GetLinkKind())
	isolated := info.GetLinkKind() == network.LinkKind_LINK_KIND_ISOLATED
	first, second := &network.Instance{Id: "first"}, &network.Instance{Id: "second"}
	link := got(client.Prepare(ctx, first)).ok(t)

	t.Run("a link is of the kind probed, and the same when asked for again", func(t *testing.T) {
		require.Equal(t, info.GetLinkKind(), link.GetKind())
		require.True(t, proto.Equal(link, got(client.Prepare(ctx, first)).ok(t)))
		crash()
		require.True(t, proto.Equal(link, got(client.Prepare(ctx, first)).ok(t)))
	})
	t.Run("links that lead somewhere are apart and listed", func(t *testing.T) {
		other := got(client.Prepare(ctx, second)).ok(t)
		require.Equal(t, isolated, proto.Equal(link, other))
		if !isolated {
			require.ElementsMatch(t, []string{"first", "second"}, got(client.List(ctx, &network.ListRequest{})).ok(t).GetIds())
		}
	})
	t.Run("a link is closed until it is bound, and has refused nothing", func(t *testing.T) {
		if _, err := client.Wait(ctx, first); err != nil {
			require.ErrorIs(t, err, errdefs.Unsupported)
		}
		if denials, err := client.Denials(ctx, first); !errors.Is(err, errdefs.Unsupported) {
			require.Empty(t, got(denials, err).ok(t).GetDenials())
		}
	})
	t.Run("binding can be repeated", func(t *testing.T) {
		for range 2 {
			got(client.Bind(ctx, &network.PolicyRequest{Id: "first"})).ok(t)
		}
	})
	t.Run("a policy is enforced or refused", func(t *testing.T) {
		open := &network.PolicyRequest{Id: "first", Policy: &network.Policy{Restricted: true, Allow: []string{"example.test:443"}}}
		if _, err := client.SetPolicy(ctx, open); isolated || err != nil {
			require.True(t, errors.Is(err, errdefs.Unsupported), "got %v", err)
		}
	})
	t.Run("a link that leads somewhere takes no malformed policy, and must have been prepared", func(t *testing.T) {
		if !isolated {
			got(client.SetPolicy(ctx, &network.PolicyRequest{Id: "first", Policy: &network.Policy{Deny: []string{"10.0.0.0/33"}}})).fails(t, errdefs.Invalid)
			got(client.Bind(ctx, &network.PolicyRequest{Id: "unknown"})).fails(t, errdefs.NotFound)
		}
	})
	t.Run("an id that is no file name is refused", func(t *testing.T) {
		got(client.Prepare(ctx, &network.Instance{Id: "../up"})).fails(t, errdefs.Invalid)
	})
	t.Run("release leaves nothing, and can be repeated", func(t *testing.T) {
		for _, instance := range []*network.Instance{first, second, first, {Id: "unknown"}} {
			got(client.Release(ctx, instance)).ok(t)
		}
		require.Empty(t, got(client.List(ctx, &network.ListRequest{})).ok(t).GetIds())
	})
}
