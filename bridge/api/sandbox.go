package api

// SpawnRequest asks for children of a snapshot.
type SpawnRequest struct {
	SnapshotTag string `json:"snapshot_tag"`
	ChildOptions
}

// ChildOptions are the options of a spawn and the body of a fork, where they default to the source's.
type ChildOptions struct {
	N              *int              `json:"n,omitempty" doc:"How many. Default 1"`
	Env            map[string]string `json:"env,omitempty" doc:"Laid over the snapshot's or the source's environment"`
	Labels         map[string]string `json:"labels,omitzero"`
	Reseed         *bool             `json:"reseed,omitempty" doc:"Reseed the interpreter's random, numpy and torch. Default true"`
	Cold           bool              `json:"cold,omitempty" doc:"Boot from the disk, and restore nothing"`
	TTLSecs        *float64          `json:"ttl_secs,omitempty" minimum:"0" maximum:"315360000" doc:"Kill it after this long. 0 is never"`
	IdlePauseSecs  *float64          `json:"idle_pause_secs,omitempty" minimum:"0" maximum:"315360000" doc:"Pause it after this long without a call. 0 is never"`
	MemoryLimitMiB *int64            `json:"memory_limit_mib,omitempty" minimum:"1" doc:"Refused: it cannot be enforced"`

	PerChildNetns bool `json:"per_child_netns,omitempty" doc:"No effect"`
	Prewarm       bool `json:"prewarm,omitempty" doc:"No effect"`
	LiveFork      bool `json:"live_fork,omitempty" doc:"No effect"`
	Hugepages     bool `json:"hugepages,omitempty" doc:"No effect"`
}

// Sandbox is a child.
type Sandbox struct {
	ID                 string            `json:"id"`
	SnapshotTag        string            `json:"snapshot_tag"`
	State              string            `json:"state" enum:"running,paused,failed"`
	Reason             *string           `json:"reason" doc:"Why it failed"`
	CreatedAtUnix      int64             `json:"created_at_unix"`
	Isolation          string            `json:"isolation" enum:"kvm,emulated" doc:"Emulation is not a security boundary"`
	Hypervisor         string            `json:"hypervisor"`
	Labels             map[string]string `json:"labels"`
	ForkedFrom         *string           `json:"forked_from" doc:"The sandbox that it is a fork of"`
	ExpiresAtUnix      *float64          `json:"expires_at_unix" doc:"When its time to live ends"`
	IdlePauseSecs      *float64          `json:"idle_pause_secs"`
	Epoch              uint64            `json:"epoch" doc:"Rises whenever the guest is rewound"`
	Pid                *int              `json:"pid" doc:"The VMM's process on the host"`
	MemoryPrivateBytes int64             `json:"memory_private_bytes" doc:"What the VMM has written, and shares with no other"`
	MemoryPSSBytes     int64             `json:"memory_pss_bytes" doc:"That, and its share of the pages that it has in common with others"`
	GuestAddr          string            `json:"guest_addr" doc:"Identifies the sandbox to the clients. It is not a network address"`

	HasBranched          bool    `json:"has_branched"`
	BranchCount          int     `json:"branch_count"`
	Netns                *string `json:"netns"`
	MemoryLimitMiB       *int64  `json:"memory_limit_mib"`
	LastBranchMemoryPath *string `json:"last_branch_memory_path"`
}

// SandboxPatch changes a sandbox's settings. What it leaves out stays.
type SandboxPatch struct {
	TTLSecs       *float64          `json:"ttl_secs,omitempty" minimum:"0" maximum:"315360000" doc:"From now. 0 is never"`
	IdlePauseSecs *float64          `json:"idle_pause_secs,omitempty" minimum:"0" maximum:"315360000" doc:"0 is never"`
	Labels        map[string]string `json:"labels,omitzero" doc:"Replaces all of them"`
}

// RollbackRequest names the snapshot to go back to.
type RollbackRequest struct {
	Tag string `json:"tag"`
}

// Base64 as an ExecRequest's Encoding carries any bytes.
const Base64 = "base64"

// ExecRequest runs a program, without a shell.
type ExecRequest struct {
	Args        []string          `json:"args" nullable:"false"`
	TimeoutSecs *float64          `json:"timeout_secs,omitempty" minimum:"0" maximum:"31536000" doc:"Default 30. 0 is no limit"`
	Env         map[string]string `json:"env,omitempty"`
	Cwd         string            `json:"cwd,omitempty" doc:"Default: the user's home"`
	User        string            `json:"user,omitempty" doc:"A name or uid, with an optional :group. Default root"`
	Stdin       string            `json:"stdin,omitempty"`
	Encoding    string            `json:"encoding,omitempty" enum:"utf-8,base64" doc:"Of stdin and both outputs. Default utf-8"`
}

// Ending is how a command or a piece of code ended.
type Ending struct {
	ExitCode   int     `json:"exit_code" doc:"-N after signal N; 1 after a timeout, or if it could not start"`
	TimedOut   bool    `json:"timed_out"`
	OOMKilled  bool    `json:"oom_killed"`
	Truncated  bool    `json:"truncated" doc:"Output past limits.output_bytes was dropped"`
	DurationMS float64 `json:"duration_ms"`
}

// ExecResult is a command's output and end.
type ExecResult struct {
	Stdout string `json:"stdout"`
	Stderr string `json:"stderr"`
	Ending
}

// EvalRequest runs Python in the warm interpreter.
type EvalRequest struct {
	Code        string   `json:"code" doc:"Statements. Variables last from call to call"`
	TimeoutSecs *float64 `json:"timeout_secs,omitempty" minimum:"0" maximum:"31536000" doc:"Default 30. 0 is no limit"`
}

// EvalResult is what the code gave.
type EvalResult struct {
	Result    *string `json:"result" doc:"The repr of a final expression that is not None"`
	Error     *string `json:"error" doc:"Type: message"`
	Traceback *string `json:"traceback"`
	Stdout    string  `json:"stdout"`
	Stderr    string  `json:"stderr"`
	Ending
}

// Pong answers a ping.
type Pong struct {
	Pong         bool   `json:"pong"`
	NumpyVersion string `json:"numpy_version" doc:"Or not-installed"`
	Pid          int    `json:"pid" doc:"The warm interpreter's, in the guest"`
	AgentLang    string `json:"agent_lang"`
	WarmupReady  bool   `json:"warmup_ready"`
}
