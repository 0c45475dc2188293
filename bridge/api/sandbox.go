package api

// SpawnRequest asks for children of a snapshot.
type SpawnRequest struct {
	SnapshotTag string `json:"snapshot_tag"`
	ChildOptions
}

// ChildOptions are the options of a spawn and of a fork, where they default to the source's.
type ChildOptions struct {
	N              *int              `json:"n,omitempty" doc:"How many. Default 1"`
	Env            map[string]string `json:"env,omitempty" doc:"Laid over the snapshot's or the source's environment"`
	Labels         map[string]string `json:"labels,omitzero"`
	Reseed         *bool             `json:"reseed,omitempty" doc:"Reseed the interpreter's random, numpy and torch. Default true"`
	Cold           bool              `json:"cold,omitempty" doc:"Boot from the disk, and restore nothing"`
	VCPUs          *int              `json:"vcpus,omitempty" minimum:"1" doc:"Another size than the snapshot's. The first such spawn makes a variant of a built snapshot. Any other source needs cold"`
	MemoryMiB      *int64            `json:"memory_mib,omitempty" minimum:"1" doc:"As vcpus"`
	DiskMiB        *int64            `json:"disk_mib,omitempty" minimum:"1" doc:"As vcpus. A disk cannot shrink"`
	Tentative      bool              `json:"tentative,omitempty" doc:"By default no network, read-only volumes and no checkpoints. It is killed when its lease lapses"`
	Checkpoints    *Checkpoints      `json:"checkpoints,omitempty"`
	SelfForkLimit  *int              `json:"self_fork_limit,omitempty" minimum:"0" maximum:"1000000" doc:"How many descendants it may ever have by forks from inside. Default 0"`
	TTLSecs        *float64          `json:"ttl_secs,omitempty" minimum:"0" maximum:"315360000" doc:"Kill it after this long. 0 is never"`
	IdlePauseSecs  *float64          `json:"idle_pause_secs,omitempty" minimum:"0" maximum:"315360000" doc:"Pause it after this long without a call. 0 is never"`
	Preemptible    *bool             `json:"preemptible,omitempty" doc:"While it is idle, it may be paused to make room for another. Its next call wakes it. wait_secs is then 600 by default"`
	LeaseSecs      *float64          `json:"lease_secs,omitempty" minimum:"0" maximum:"315360000" doc:"Pause it after this long without a renewal, and kill it a day later. A fork does not inherit it"`
	WaitSecs       *float64          `json:"wait_secs,omitempty" minimum:"0" maximum:"315360000" doc:"Queue for this long if the quota or the host has no capacity. Its wake-ups do the same"`
	Network        *Network          `json:"network,omitempty" doc:"Where it may go. Default: the public internet"`
	Secrets        map[string]Secret `json:"secrets,omitzero" doc:"By the name of the variable that holds the placeholder"`
	Volumes        []Mount           `json:"volumes,omitzero" doc:"What to mount. In a fork it replaces the source's list"`
	MemoryLimitMiB *int64            `json:"memory_limit_mib,omitempty" minimum:"1" maximum:"4194304" doc:"The most host memory that it may have of its own. Past that it is killed, and turns failed"`
	CPULimit       *float64          `json:"cpu_limit,omitempty" minimum:"0.01" maximum:"1024" doc:"The most CPUs' worth of time that it may use"`

	DiskMiBPerSec    *float64 `json:"disk_mib_per_sec,omitempty" minimum:"0.1" maximum:"1048576" doc:"The most that it may read and write on its disk in a second"`
	DiskIOPS         *int64   `json:"disk_iops,omitempty" minimum:"1" maximum:"100000000" doc:"The most reads and writes of its disk in a second"`
	NetworkMiBPerSec *float64 `json:"network_mib_per_sec,omitempty" minimum:"0.1" maximum:"1048576" doc:"The most that its NIC may carry in a second, in each direction. Firecracker only"`

	PerChildNetns bool `json:"per_child_netns,omitempty" doc:"No effect"`
	Prewarm       bool `json:"prewarm,omitempty" doc:"No effect"`
	LiveFork      bool `json:"live_fork,omitempty" doc:"No effect"`
	Hugepages     bool `json:"hugepages,omitempty" doc:"No effect"`
}

// ForkRequest asks for children of a sandbox.
type ForkRequest struct {
	ChildOptions
	At int `json:"at,omitempty" minimum:"1" doc:"A step in its history. The children start from the checkpoint before that step, and not from the present"`
}

// Sandbox is a child.
type Sandbox struct {
	ID                 string            `json:"id"`
	Tenant             string            `json:"tenant,omitempty" doc:"Its owner, unless that is the administrator"`
	Node               string            `json:"node,omitempty" doc:"Where it is in a cluster"`
	Stored             bool              `json:"stored,omitempty" doc:"It is paused in a cluster's store, and outlasts its node"`
	SnapshotTag        string            `json:"snapshot_tag"`
	State              string            `json:"state" enum:"running,paused,failed"`
	Reason             *string           `json:"reason" doc:"Why it failed, or was paused without being asked to"`
	Warning            string            `json:"warning,omitempty" doc:"What its last boot or pause could not do, such as flush its files or start its template's server"`
	CreatedAtUnix      int64             `json:"created_at_unix"`
	Isolation          string            `json:"isolation" enum:"kvm,emulated" doc:"Emulation is not a security boundary"`
	Hypervisor         string            `json:"hypervisor"`
	VCPUs              int               `json:"vcpus,omitempty"`
	MemoryMiB          int64             `json:"memory_mib,omitempty"`
	DiskMiB            int64             `json:"disk_mib,omitempty"`
	Services           []string          `json:"services,omitempty" doc:"Those of its snapshot's Compose stack"`
	Labels             map[string]string `json:"labels"`
	ForkedFrom         *string           `json:"forked_from" doc:"The sandbox that it is a fork of"`
	ForkedAfter        int               `json:"forked_after" doc:"The last step in the history of that sandbox at the fork, or 0"`
	Tentative          bool              `json:"tentative"`
	Checkpoints        int               `json:"checkpoints" doc:"The most that it keeps"`
	SelfForkLimit      int               `json:"self_fork_limit"`
	SelfForkIndex      int               `json:"self_fork_index" doc:"From 1 in a child that was forked from inside, and otherwise 0"`
	Pooled             bool              `json:"pooled" doc:"It came from the warm pool"`
	ExpiresAtUnix      *float64          `json:"expires_at_unix" doc:"When its time to live ends"`
	IdlePauseSecs      *float64          `json:"idle_pause_secs"`
	Preemptible        bool              `json:"preemptible"`
	LeaseSecs          *float64          `json:"lease_secs"`
	AbandonedAtUnix    *float64          `json:"abandoned_at_unix" doc:"When its lease lapsed"`
	Epoch              uint64            `json:"epoch" doc:"Rises whenever the guest is rewound"`
	Pid                *int              `json:"pid" doc:"The VMM's process on the host"`
	MemoryPrivateBytes int64             `json:"memory_private_bytes" doc:"What the VMM has written, and shares with no other"`
	MemoryPSSBytes     int64             `json:"memory_pss_bytes" doc:"That, and its share of the pages that it has in common with others. 0 in the reply to a spawn or a fork"`
	MemoryLimitMiB     *int64            `json:"memory_limit_mib"`
	CPULimit           *float64          `json:"cpu_limit"`
	DiskMiBPerSec      *float64          `json:"disk_mib_per_sec"`
	DiskIOPS           *int64            `json:"disk_iops"`
	NetworkMiBPerSec   *float64          `json:"network_mib_per_sec"`
	GuestAddr          string            `json:"guest_addr" doc:"Identifies the sandbox to the clients. It is not a network address"`

	Network Network              `json:"network"`
	Secrets map[string]SecretUse `json:"secrets"`
	Volumes []Mount              `json:"volumes"`

	HasBranched          bool    `json:"has_branched"`
	BranchCount          int     `json:"branch_count"`
	Netns                *string `json:"netns"`
	LastBranchMemoryPath *string `json:"last_branch_memory_path"`
}

// SandboxPatch changes a sandbox's settings. What it leaves out stays.
type SandboxPatch struct {
	TTLSecs       *float64          `json:"ttl_secs,omitempty" minimum:"0" maximum:"315360000" doc:"From now. 0 is never"`
	IdlePauseSecs *float64          `json:"idle_pause_secs,omitempty" minimum:"0" maximum:"315360000" doc:"0 is never"`
	LeaseSecs     *float64          `json:"lease_secs,omitempty" minimum:"0" maximum:"315360000" doc:"0 removes the lease"`
	Checkpoints   *Checkpoints      `json:"checkpoints,omitempty"`
	Labels        map[string]string `json:"labels,omitzero" doc:"Replaces all of them"`
	Network       *Network          `json:"network,omitempty" doc:"Replaces the whole policy. {} is the default one"`
	Secrets       map[string]Secret `json:"secrets,omitzero" doc:"Replaces all of them"`
}

// RollbackRequest names the snapshot to go back to.
type RollbackRequest struct {
	Tag string `json:"tag"`
}

// AdoptRequest names the sandbox to become.
type AdoptRequest struct {
	From string `json:"from" doc:"A sandbox, which is killed once that is done"`
}

// RenewRequest renews the leases of sandboxes.
type RenewRequest struct {
	IDs []string `json:"ids" nullable:"false"`
}

// RenewResult names the sandboxes that are gone.
type RenewResult struct {
	Missing []string `json:"missing"`
}
