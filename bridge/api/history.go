package api

import "encoding/json"

// The budget that `true` stands for, and the largest.
const (
	DefaultCheckpoints = 32
	MaxCheckpoints     = 1000
)

// Checkpoints is how many a sandbox keeps, one from before each command and eval. In JSON it may also be a boolean.
type Checkpoints int

// UnmarshalJSON takes both forms.
func (c *Checkpoints) UnmarshalJSON(text []byte) error {
	var budget float64
	switch string(text) {
	case "true":
		budget = DefaultCheckpoints
	case "false":
	default:
		if err := json.Unmarshal(text, &budget); err != nil {
			return err
		}
	}
	*c = Checkpoints(budget)
	return nil
}

// HistoryEntry is one entry of a sandbox's history.
type HistoryEntry struct {
	Index      int      `json:"index" doc:"Counts from 1"`
	After      int      `json:"after" doc:"The step that the guest had last taken, or 0. After an undo it is not the one before"`
	Kind       string   `json:"kind" doc:"exec, eval, adopt or merge"`
	Text       string   `json:"text" doc:"The command, the code or the other sandbox's id. Cut at 4 KiB"`
	AtUnix     float64  `json:"at_unix"`
	Outcome    string   `json:"outcome" enum:"ok,failed,timed_out,unfinished" doc:"unfinished: it still runs, or its end was not seen"`
	ExitCode   *int     `json:"exit_code"`
	Error      *string  `json:"error" doc:"What the code raised, or why the call failed"`
	DurationMS *float64 `json:"duration_ms"`
	Checkpoint *string  `json:"checkpoint" doc:"The tag of a snapshot from just before it"`
	Branches   []string `json:"branches" doc:"The tags under which the sandbox was saved after it"`
	Undone     bool     `json:"undone" doc:"The sandbox's present does not follow from it"`
}

// UndoRequest says how far to go back. The default is one step.
type UndoRequest struct {
	Steps  int `json:"steps,omitempty" minimum:"1" maximum:"1000000000" doc:"How many of the last steps"`
	Before int `json:"before,omitempty" minimum:"1" maximum:"1000000000" doc:"The index of any step, also of one that was undone"`
}
