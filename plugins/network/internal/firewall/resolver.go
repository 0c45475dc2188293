package firewall

import (
	"context"
	"net"
	"strings"

	"github.com/miekg/dns"
	"golang.org/x/net/netutil"

	"github.com/forkd/forkd/core/egress/policy"
)

// What one guest may have under way at its resolver.
const (
	maxQueries        = 128
	maxDNSConnections = 16
)

// ServeDNS answers the guest on two sockets at the gateway's port 53, and closes them with the firewall.
func (fw *Firewall) ServeDNS(packets net.PacketConn, streams net.Listener) {
	slots := make(chan struct{}, maxQueries)
	handler := dns.HandlerFunc(func(w dns.ResponseWriter, query *dns.Msg) {
		select {
		case slots <- struct{}{}:
			defer func() { <-slots }()
		default:
			return // the guest asks again
		}
		if len(query.Question) != 1 {
			return
		}
		reply := new(dns.Msg).SetReply(query)
		reply.RecursionAvailable, reply.Compress = true, true
		reply.Rcode, reply.Answer = fw.resolve(query.Question[0])
		if w.LocalAddr().Network() == UDP {
			reply.Truncate(dns.MinMsgSize)
		}
		_ = w.WriteMsg(reply)
	})
	for _, server := range []*dns.Server{
		{Handler: handler, PacketConn: packets},
		{Handler: handler, Listener: netutil.LimitListener(streams, maxDNSConnections)},
	} {
		go func() { _ = server.ActivateAndServe() }()
	}
	context.AfterFunc(fw.open, func() {
		packets.Close()
		streams.Close()
	})
}

func (fw *Firewall) resolve(question dns.Question) (code int, answers []dns.RR) {
	current := fw.rules.Load()
	if current == nil {
		return dns.RcodeServerFailure, nil
	}
	egress, name := current.policy, strings.ToLower(question.Name)
	switch {
	case !egress.Resolves(name):
		fw.denials.addLookup(name, whyUnresolved(egress, name))
		return dns.RcodeNameError, nil
	case question.Qclass != dns.ClassINET || question.Qtype == dns.TypeAAAA:
		return dns.RcodeSuccess, nil
	case egress.Restricted && question.Qtype != dns.TypeA:
		fw.denials.addLookup(name, "only addresses are looked up under allow")
		return dns.RcodeSuccess, nil
	}
	reply, err := fw.host.ask(fw.open, name, question.Qtype)
	if err != nil {
		return dns.RcodeServerFailure, nil
	}
	// An allowed name may be an alias of any that is not denied.
	denials := policy.Policy{Deny: egress.Deny}
	for _, record := range reply.Answer {
		if alias, ok := record.(*dns.CNAME); ok && !denials.Resolves(alias.Target) {
			fw.denials.addLookup(name, "an alias of a denied name")
			return dns.RcodeNameError, nil
		}
	}
	for _, address := range addressesIn(reply) {
		fw.names.add(address, strings.TrimSuffix(name, "."))
	}
	return reply.Rcode, reply.Answer
}

func whyUnresolved(egress *policy.Policy, name string) string {
	if _, ok := policy.Canonical(name); !ok {
		return "not a host name"
	}
	for _, entry := range egress.Deny {
		if entry.Covers(name, 0) {
			return "denied by " + entry.String()
		}
	}
	return "not in allow"
}
