package api

// The states of a Node.
const (
	NodeReady      = "ready"
	NodeDraining   = "draining"
	NodeRestarting = "restarting"
	NodeLost       = "lost"
)

// Node is one daemon of a cluster, as its Lease describes it.
type Node struct {
	Name          string `json:"name"`
	Self          bool   `json:"self" doc:"It is the one that has answered"`
	State         string `json:"state" enum:"ready,draining,restarting,lost"`
	Address       string `json:"address" doc:"Where the other nodes reach it"`
	Hypervisor    string `json:"hypervisor"`
	CPU           string `json:"cpu" doc:"Its model. A snapshot is restored only where this is the same"`
	CPUs          int    `json:"cpus"`
	Running       int    `json:"running"`
	FreeSandboxes *int   `json:"free_sandboxes" doc:"null for any number"`
	Cached        int    `json:"cached" doc:"How many snapshots it says it holds, up to 64"`
}

// DrainRequest is for the node that gets it.
type DrainRequest struct {
	IfCordoned bool `json:"if_cordoned,omitempty" doc:"Do nothing unless Kubernetes has cordoned the node"`
}

// DrainResult has the ids of the node's sandboxes.
type DrainResult struct {
	Moved  []string `json:"moved"`
	Stayed []string `json:"stayed" doc:"Those that have failed, need the node's volumes or workspaces, or have no other node to go to"`
}
