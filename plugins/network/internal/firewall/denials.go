package firewall

import (
	"slices"
	"strings"
	"sync"
	"time"

	"github.com/forkd/forkd/core/plugin/network"
)

const maxDenials = 256

// denialLog keeps the latest denials, each once.
type denialLog struct {
	mu sync.Mutex
	// An entry never changes once it is here, so replies can share it.
	entries []*network.Denial
}

func (l *denialLog) addFlow(flow Flow, names []string, reason string) {
	denial := &network.Denial{Protocol: flow.Protocol, Destination: flow.Destination.Addr().String(), Reason: reason}
	if flow.Protocol == TCP || flow.Protocol == UDP {
		denial.Destination = flow.Destination.String()
	}
	if len(names) > 0 {
		denial.Name = names[len(names)-1]
	}
	l.add(denial)
}

// addLookup takes a name in the text form of DNS, which escapes every byte that is not printable.
func (l *denialLog) addLookup(name, reason string) {
	l.add(&network.Denial{Protocol: "dns", Name: strings.TrimSuffix(name, "."), Reason: reason})
}

func (l *denialLog) add(denial *network.Denial) {
	l.mu.Lock()
	defer l.mu.Unlock()
	denial.UnixNanos, denial.Count = time.Now().UnixNano(), 1
	if i := slices.IndexFunc(l.entries, func(known *network.Denial) bool {
		return known.Protocol == denial.Protocol && known.Destination == denial.Destination && known.Name == denial.Name && known.Reason == denial.Reason
	}); i >= 0 {
		denial.Count += l.entries[i].Count
		l.entries = slices.Delete(l.entries, i, i+1)
	} else if len(l.entries) == maxDenials {
		l.entries = slices.Delete(l.entries, 0, 1)
	}
	l.entries = append(l.entries, denial)
}

func (l *denialLog) list() *network.DenialList {
	l.mu.Lock()
	defer l.mu.Unlock()
	return &network.DenialList{Denials: slices.Clone(l.entries)}
}
