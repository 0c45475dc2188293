package api

// The values of Snapshot.Status.
const (
	StatusWriting = "writing"
	StatusReady   = "ready"
)

// SnapshotRequest asks for a parent to be booted and saved.
type SnapshotRequest struct {
	Tag       string            `json:"tag" doc:"1 to 64 letters, digits, hyphens and underscores"`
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
	Tag           string `json:"tag"`
	Dir           string `json:"dir"`
	CreatedAtUnix int64  `json:"created_at_unix"`
	Status        string `json:"status" enum:"writing,ready"`
	Bootable      bool   `json:"bootable" doc:"Whether it can be restored on this host"`
	Warning       string `json:"warning,omitempty" doc:"Why it is not bootable"`
	Hypervisor    string `json:"hypervisor,omitempty"`
	VCPUs         int    `json:"vcpus,omitempty"`
	MemoryMiB     int64  `json:"memory_mib,omitempty"`
	DiskMiB       int64  `json:"disk_mib,omitempty"`
}

// SnapshotDetail is a snapshot's sizes and its place in a chain.
type SnapshotDetail struct {
	Tag                 string   `json:"tag"`
	Dir                 string   `json:"dir"`
	CreatedAtUnix       int64    `json:"created_at_unix"`
	MemoryLogicalBytes  int64    `json:"memory_logical_bytes"`
	MemoryPhysicalBytes int64    `json:"memory_physical_bytes"`
	VMStateBytes        int64    `json:"vmstate_bytes"`
	ChainDepth          int      `json:"chain_depth" doc:"0 for a base"`
	Dependents          []string `json:"dependents"`
	Ancestors           []string `json:"ancestors"`
}
