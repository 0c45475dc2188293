package sandbox

import "time"

// Ancestor is a sandbox that another descends from, and the snapshot at which their line left it.
type Ancestor struct {
	Sandbox string `json:"sandbox"`
	// Snapshot is empty if it has stayed on another host.
	Snapshot string `json:"snapshot,omitempty"`
}

// Merged is a merge of a sandbox into another. The next one between the two counts from Snapshot, which is the first one's.
type Merged struct {
	Into     string    `json:"into"`
	Scope    string    `json:"scope"`
	Snapshot string    `json:"snapshot"`
	At       time.Time `json:"at"`
	// Rollbacks and IntoRollbacks are each sandbox's count at the time. A later rollback may have undone the merge.
	Rollbacks     uint64 `json:"rollbacks"`
	IntoRollbacks uint64 `json:"into_rollbacks"`
}

// Family is a sandbox's part in forks from inside.
type Family struct {
	// Limit is how many descendants the head of a family may ever have, and Used how many it has had.
	Limit int `json:"limit"`
	Used  int `json:"used,omitempty"`
	// Head and the rest are set for a child that its parent's guest asked for.
	Head  string `json:"head,omitempty"`
	Ask   uint64 `json:"ask,omitempty"`
	Index int    `json:"index,omitempty"`
	// Result is set once the child has given it.
	Result *Result `json:"result,omitempty"`
}

// Result is what a child came to.
type Result struct {
	// Value is JSON.
	Value []byte `json:"value,omitempty"`
	Error string `json:"error,omitempty"`
}

// IsChildOf reports whether the guest of another sandbox asked for this one.
func (r Record) IsChildOf(id string) bool { return r.Family.Head != "" && r.ForkedFrom == id }
