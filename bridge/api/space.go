package api

// Size is what something takes on the daemon's disk.
type Size struct {
	OwnBytes    int64 `json:"own_bytes" doc:"What goes when it goes"`
	SharedBytes int64 `json:"shared_bytes" doc:"What something else needs too"`
}

// DiskItem is one thing that takes space. A sandbox's checkpoints count as part of it.
type DiskItem struct {
	Kind   string `json:"kind" enum:"snapshot,sandbox,volume,cache,other"`
	Name   string `json:"name"`
	Tenant string `json:"tenant,omitempty"`
	Size
	Freeable bool `json:"freeable" doc:"A prune removes it"`
}

// DiskUsage is all of a data directory.
type DiskUsage struct {
	Items         []DiskItem `json:"items" doc:"The largest first, by own_bytes"`
	TotalBytes    int64      `json:"total_bytes" doc:"What is shared counts once"`
	FreeableBytes int64      `json:"freeable_bytes"`
	FreeBytes     int64      `json:"free_bytes" doc:"What its file system has left"`
}

// PruneRequest asks to free what nothing needs.
type PruneRequest struct {
	DryRun bool `json:"dry_run,omitempty" doc:"Remove nothing"`
}

// Pruned is what a prune has freed, or would.
type Pruned struct {
	Items      []DiskItem `json:"items"`
	FreedBytes int64      `json:"freed_bytes"`
	Warning    string     `json:"warning,omitempty" doc:"What it had to leave"`
}

// CollectRequest asks to remove from a store what nothing needs.
type CollectRequest struct {
	URL    string       `json:"url" minLength:"1" maxLength:"2048" doc:"s3://BUCKET/PATH or oci://REGISTRY/REPOSITORY"`
	Access *StoreAccess `json:"access,omitempty" doc:"Default: the daemon's own"`
	DryRun bool         `json:"dry_run,omitempty" doc:"Remove nothing"`
}

// Collected is what a collection has removed, or would.
type Collected struct {
	Names      int    `json:"names" doc:"Snapshots and sandboxes that a cluster no longer has"`
	Objects    int    `json:"objects"`
	FreedBytes int64  `json:"freed_bytes"`
	KeptBytes  int64  `json:"kept_bytes"`
	Warning    string `json:"warning,omitempty" doc:"What is left to the store"`
}
