package api

// The values of Snapshot.Status.
const (
	StatusWriting = "writing"
	StatusReady   = "ready"
	StatusFailed  = "failed"
)

// SnapshotRequest asks for a parent to be booted and saved.
type SnapshotRequest struct {
	Tag       string            `json:"tag" doc:"1 to 64 letters, digits, hyphens and underscores"`
	From      string            `json:"from,omitempty" doc:"A snapshot to add a layer to. With other vcpus or memory_mib, its disk is booted cold"`
	Labels    map[string]string `json:"labels,omitempty"`
	Kernel    string            `json:"kernel,omitempty" doc:"A kernel on the daemon's host, in place of forkd's own"`
	RootFS    string            `json:"rootfs,omitempty" doc:"An ext4 image on the daemon's host, in place of the default. It is copied, and never written"`
	VCPUs     *int              `json:"vcpus,omitempty" minimum:"1" doc:"Default 1"`
	MemoryMiB *int64            `json:"memory_mib,omitempty" minimum:"1" doc:"Default 512"`
	DiskMiB   *int64            `json:"disk_mib,omitempty" minimum:"1" doc:"The private disk, which is sparse. Default 10240"`
	Env       map[string]string `json:"env,omitempty"`
	Run       []string          `json:"run,omitempty" doc:"Shell commands to run before the snapshot"`
	Warm      string            `json:"warm,omitempty" doc:"Python to run in the warm interpreter after them"`

	RW           bool   `json:"rw,omitempty" doc:"No effect: every guest's root is writable"`
	Tap          string `json:"tap,omitempty" doc:"No effect: every guest has a link of its own"`
	BootWaitSecs *int   `json:"boot_wait_secs,omitempty" minimum:"0" maximum:"60" doc:"No effect: the snapshot is taken when the guest is ready"`
}

// Snapshot is a saved machine.
type Snapshot struct {
	Tag           string            `json:"tag"`
	Dir           string            `json:"dir"`
	CreatedAtUnix int64             `json:"created_at_unix"`
	Status        string            `json:"status" enum:"writing,ready,failed"`
	Bootable      bool              `json:"bootable" doc:"Whether it can be restored on this host"`
	Warning       string            `json:"warning,omitempty" doc:"Why it is not bootable"`
	Hypervisor    string            `json:"hypervisor,omitempty"`
	VCPUs         int               `json:"vcpus,omitempty"`
	MemoryMiB     int64             `json:"memory_mib,omitempty"`
	DiskMiB       int64             `json:"disk_mib,omitempty"`
	Labels        map[string]string `json:"labels,omitempty"`
	ExpiresAtUnix float64           `json:"expires_at_unix,omitempty"`

	BranchedFrom      string `json:"branched_from,omitempty" doc:"A sandbox's id, or compact: and a tag"`
	PauseMS           *int64 `json:"pause_ms,omitempty" doc:"How long the branch stopped its source"`
	PauseMicros       int64  `json:"pause_us,omitempty" doc:"The same, in microseconds"`
	DiffMS            *int64 `json:"diff_ms,omitempty"`
	DiffPhysicalBytes *int64 `json:"diff_physical_bytes,omitempty" doc:"The memory and disk that the branch stored"`
	DiffLogicalBytes  *int64 `json:"diff_logical_bytes,omitempty" doc:"The guest's memory"`
}

// The values of BranchRequest.Mode.
const (
	ModeDiff = "diff"
	ModeFull = "full"
	ModeLive = "live"
)

// BranchRequest saves a sandbox as a snapshot.
type BranchRequest struct {
	Tag     string            `json:"tag,omitempty" doc:"Default: made from the sandbox's id"`
	Mode    string            `json:"mode,omitempty" enum:"diff,full,live" doc:"diff, the default, stores what changed; full starts a chain of its own; live is diff"`
	Wait    *bool             `json:"wait,omitempty" doc:"With false, the reply is 202 once the source runs again, and the snapshot is finished in the background"`
	Labels  map[string]string `json:"labels,omitempty"`
	TTLSecs float64           `json:"ttl_secs,omitempty" minimum:"0" maximum:"315360000" doc:"Delete the tag after this long. 0 is never"`

	ParentTag   string `json:"parent_tag,omitempty" doc:"If given, it must be the sandbox's snapshot_tag"`
	Diff        bool   `json:"diff,omitempty" doc:"The older form of mode"`
	Live        bool   `json:"live,omitempty" doc:"The older form of mode"`
	MeasureDiff bool   `json:"measure_diff,omitempty" doc:"No effect: a diff is always measured"`
}

// CompactRequest names the copy of a snapshot that has no chain.
type CompactRequest struct {
	To string `json:"to"`
}

// SnapshotDetail is a snapshot's sizes and its place in a chain.
type SnapshotDetail struct {
	Tag                 string   `json:"tag"`
	Dir                 string   `json:"dir"`
	CreatedAtUnix       int64    `json:"created_at_unix"`
	MemoryLogicalBytes  int64    `json:"memory_logical_bytes"`
	MemoryPhysicalBytes int64    `json:"memory_physical_bytes"`
	VMStateBytes        int64    `json:"vmstate_bytes"`
	ChainDepth          int      `json:"chain_depth" doc:"Its layers above the base; compaction lowers it"`
	ParentTag           string   `json:"parent_tag,omitempty" doc:"The nearest ancestor that has a tag"`
	ParentContentHash   string   `json:"parent_content_hash,omitempty" doc:"The SHA-256 of the memory in the parent's top layer"`
	DiskPhysicalBytes   int64    `json:"disk_physical_bytes"`
	Dependents          []string `json:"dependents"`
	Ancestors           []string `json:"ancestors"`
}
