package api

// WorkspaceRequest creates a workspace: a name for a sandbox that can be put away and brought back.
type WorkspaceRequest struct {
	Name           string `json:"name"`
	SnapshotTag    string `json:"snapshot_tag"`
	PerChildNetns  bool   `json:"per_child_netns,omitempty" doc:"No effect"`
	MemoryLimitMiB *int64 `json:"memory_limit_mib,omitempty" minimum:"1" maximum:"4194304" doc:"The most host memory that it may have of its own. Past that it is killed, and turns failed"`
}

// SuspendRequest is the body of a suspend.
type SuspendRequest struct {
	Diff bool `json:"diff,omitempty" doc:"No effect: only what changed is ever stored"`
}

// Workspace is the Rust forkd's form of a sandbox that can be paused.
type Workspace struct {
	ID                string `json:"id"`
	Name              string `json:"name"`
	SourceSnapshotTag string `json:"source_snapshot_tag"`
	Status            string `json:"status" enum:"running,suspended,stale" doc:"stale if its sandbox has failed or was killed"`
	CreatedAtUnix     int64  `json:"created_at_unix"`
	LastActiveUnix    int64  `json:"last_active_unix"`
	CurrentStateTag   string `json:"current_state_tag,omitempty"`
	LiveSandboxID     string `json:"live_sandbox_id,omitempty"`
}
