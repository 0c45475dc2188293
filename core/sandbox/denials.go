package sandbox

import (
	"context"
	"log/slog"
	"slices"
	"time"
)

const (
	maxDenials = 256
	// denialsTimeout keeps a backend in trouble from holding up a pause or a rollback.
	denialsTimeout = 5 * time.Second
)

// Denial is something that the policy refused, and how often.
type Denial struct {
	Refused
	// At is when it last happened.
	At    time.Time `json:"at"`
	Count int64     `json:"count"`
}

// Refused is what the repeats of a Denial have in common.
type Refused struct {
	Protocol    string `json:"protocol"`
	Destination string `json:"destination,omitempty"`
	Name        string `json:"name,omitempty"`
	Reason      string `json:"reason"`
}

// Denials lists what a sandbox was refused lately, oldest first. It does not wake it.
func (m *Manager) Denials(ctx context.Context, id string) ([]Denial, error) {
	record, err := m.Record(ctx, id)
	if err != nil {
		return nil, err
	}
	return m.denials(ctx, record)
}

// denials adds those of the record's instance to those of its earlier ones.
func (m *Manager) denials(ctx context.Context, record Record) ([]Denial, error) {
	if record.State != Running {
		return record.PastDenials, nil
	}
	recent, err := m.Launcher.Denials(ctx, record.Instance)
	all := slices.Clone(record.PastDenials)
	for _, d := range recent {
		denial := Denial{Refused{d.GetProtocol(), d.GetDestination(), d.GetName(), d.GetReason()}, time.Unix(0, d.GetUnixNanos()).UTC(), d.GetCount()}
		if i := slices.IndexFunc(all, func(past Denial) bool { return past.Refused == denial.Refused }); i >= 0 {
			denial.Count += all[i].Count
			all = slices.Delete(all, i, i+1)
		}
		all = append(all, denial)
	}
	return all[max(len(all)-maxDenials, 0):], err
}

// lastDenials is for a record whose instance is about to go, with what the backend knows of it.
func (m *Manager) lastDenials(ctx context.Context, record Record) []Denial {
	ctx, cancel := context.WithTimeout(ctx, denialsTimeout)
	defer cancel()
	all, err := m.denials(ctx, record)
	if err != nil {
		slog.Warn("keeping a sandbox's denials", "sandbox", record.ID, "error", err)
	}
	return all
}
