package api

// VolumeRequest names a new volume.
type VolumeRequest struct {
	Name string `json:"name"`
}

// Volume is a directory that sandboxes share, and that outlives them.
type Volume struct {
	Name          string   `json:"name"`
	CreatedAtUnix int64    `json:"created_at_unix"`
	SizeBytes     int64    `json:"size_bytes" doc:"What it counts against its limit and its tenant's quota"`
	Sandboxes     []string `json:"sandboxes" doc:"Those that mount it"`
}

// Mount puts a volume or a host directory in a sandbox.
type Mount struct {
	Name     string `json:"name,omitempty" doc:"A volume"`
	HostPath string `json:"host_path,omitempty" doc:"In place of name, a directory on the daemon's host. For the administrator alone"`
	Path     string `json:"path" doc:"Where it appears in the guest"`
	ReadOnly bool   `json:"read_only,omitempty"`
}
