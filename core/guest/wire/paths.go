package wire

// Paths in every guest.
const (
	// AgentDir is a tmpfs with the agent's own files.
	AgentDir = "/run/forkd"
	// CommandPath is the guest's forkd command.
	CommandPath = AgentDir + "/bin/forkd"
	// DiskDir is a part of the private disk that lies outside the root's overlay.
	DiskDir = AgentDir + "/disk"
	// ModulesDir has a directory for the kernel's release, as /lib/modules does. A build fills it.
	ModulesDir = DiskDir + "/modules"
)
