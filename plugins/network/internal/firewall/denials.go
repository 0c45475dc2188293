package firewall

import (
	"slices"
	"strings"
	"sync"
	"time"

	"github.com/forkd/forkd/core/plugin/network"
)

const maxDenials = 256

type cause struct{ protocol, destination, name, reason string }

type denial struct {
	cause
	last  time.Time
	count int64
}

// denialLog keeps the latest denials, each once.
type denialLog struct {
	mu      sync.Mutex
	entries []denial
}

func (l *denialLog) addFlow(flow Flow, names []string, reason string) {
	c := cause{protocol: flow.Protocol, destination: flow.Destination.Addr().String(), reason: reason}
	if flow.Protocol == TCP || flow.Protocol == UDP {
		c.destination = flow.Destination.String()
	}
	if len(names) > 0 {
		c.name = names[len(names)-1]
	}
	l.add(c)
}

// addLookup takes a name in the text form of DNS, which escapes every byte that is not printable.
func (l *denialLog) addLookup(name, reason string) {
	l.add(cause{protocol: "dns", name: strings.TrimSuffix(name, "."), reason: reason})
}

func (l *denialLog) add(c cause) {
	l.mu.Lock()
	defer l.mu.Unlock()
	entry := denial{cause: c, last: time.Now(), count: 1}
	if i := slices.IndexFunc(l.entries, func(known denial) bool { return known.cause == c }); i >= 0 {
		entry.count += l.entries[i].count
		l.entries = slices.Delete(l.entries, i, i+1)
	} else if len(l.entries) == maxDenials {
		l.entries = slices.Delete(l.entries, 0, 1)
	}
	l.entries = append(l.entries, entry)
}

func (l *denialLog) list() *network.DenialList {
	l.mu.Lock()
	defer l.mu.Unlock()
	list := &network.DenialList{}
	for _, entry := range l.entries {
		list.Denials = append(list.Denials, &network.Denial{
			UnixNanos: entry.last.UnixNano(), Count: entry.count,
			Protocol: entry.protocol, Destination: entry.destination, Name: entry.name, Reason: entry.reason,
		})
	}
	return list
}
