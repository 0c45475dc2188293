package api

// Quota bounds what a tenant has at once. What is nil has no limit.
type Quota struct {
	MaxSandboxes *int     `json:"max_sandboxes,omitempty" minimum:"0" maximum:"1000000000" doc:"Running sandboxes"`
	MaxMemoryMiB *int64   `json:"max_memory_mib,omitempty" minimum:"0" maximum:"1099511627776" doc:"The sum of its VMs' memory_mib, or of their memory_limit_mib where that is lower"`
	MaxDiskMiB   *int64   `json:"max_disk_mib,omitempty" minimum:"0" maximum:"1099511627776" doc:"Its snapshots, private disks, volumes and uploads"`
	MaxCPU       *float64 `json:"max_cpu,omitempty" minimum:"0" maximum:"1000000000" doc:"The sum of its VMs' vcpus, or of their cpu_limit where that is lower"`
}

// TenantRequest adds a tenant.
type TenantRequest struct {
	Name string `json:"name"`
	Quota
	Network *Network `json:"network,omitempty" doc:"The most that its guests may reach. Default: the public internet"`
}

// TenantPatch changes a tenant. What it leaves out stays.
type TenantPatch struct {
	Quota
	Unlimited []string `json:"unlimited,omitempty" enum:"max_sandboxes,max_memory_mib,max_disk_mib,max_cpu" doc:"The quotas to remove"`
	Network   *Network `json:"network,omitempty" doc:"Replaces the whole policy, for running sandboxes too"`
}

// Tenant is a customer of the daemon.
type Tenant struct {
	Name          string `json:"name"`
	CreatedAtUnix int64  `json:"created_at_unix"`
	Quota
	Network  Network `json:"network"`
	Usage    Usage   `json:"usage"`
	Tokens   []Token `json:"tokens"`
	Token    string  `json:"token,omitempty" doc:"Only in the reply that creates it"`
	Deleting bool    `json:"deleting,omitempty" doc:"Its deletion has not finished"`
}

// TokenRequest asks for another token.
type TokenRequest struct {
	RevokeOthers bool `json:"revoke_others,omitempty" doc:"Make it the only one"`
}

// Token is one of a tenant's.
type Token struct {
	ID            string `json:"id"`
	CreatedAtUnix int64  `json:"created_at_unix"`
	Token         string `json:"token,omitempty" doc:"Only in the reply that creates it"`
}

// Usage is what a tenant has at the moment.
type Usage struct {
	Sandboxes int     `json:"sandboxes" doc:"Running or starting"`
	Paused    int     `json:"paused"`
	Failed    int     `json:"failed"`
	Queued    int     `json:"queued" doc:"Calls that wait for capacity"`
	MemoryMiB int64   `json:"memory_mib"`
	CPU       float64 `json:"cpu"`
	DiskBytes int64   `json:"disk_bytes" doc:"Not counted for the administrator"`
}

// Capacity is what is free, on the host and for the caller.
type Capacity struct {
	Host   HostCapacity   `json:"host"`
	Tenant TenantCapacity `json:"tenant"`
}

// HostCapacity is what the host has left for all tenants together.
type HostCapacity struct {
	FreeSandboxes   *int  `json:"free_sandboxes" doc:"How many more would be admitted. Null is any number"`
	FreeMemoryMiB   int64 `json:"free_memory_mib" doc:"Neither in use nor reserved"`
	FreeDiskMiB     int64 `json:"free_disk_mib"`
	MemoryMiB       int64 `json:"memory_mib" doc:"All that sandboxes could have on an empty host"`
	ChildReserveMiB int64 `json:"child_reserve_mib"`
	CPUs            int   `json:"cpus"`
}

// TenantCapacity is what the caller's quota leaves. Null is no limit.
type TenantCapacity struct {
	Name *string `json:"name" doc:"Null for the administrator"`
	Quota
	Usage         Usage    `json:"usage"`
	FreeSandboxes *int     `json:"free_sandboxes"`
	FreeMemoryMiB *int64   `json:"free_memory_mib"`
	FreeDiskMiB   *int64   `json:"free_disk_mib"`
	FreeCPU       *float64 `json:"free_cpu"`
}

// SnapshotPatch changes who may use one of the administrator's snapshots.
type SnapshotPatch struct {
	Shared bool `json:"shared" doc:"Whether every tenant may use it, read-only"`
}

// ResumeRequest says how to wake a sandbox.
type ResumeRequest struct {
	WaitSecs *float64 `json:"wait_secs,omitempty" minimum:"0" maximum:"315360000" doc:"Queue for capacity for this long. Default: as at its spawn"`
}
