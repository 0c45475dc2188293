package api

import "github.com/forkd/forkd/core/errdefs"

// The values of Snapshot.Status.
const (
	StatusWriting = "writing"
	StatusReady   = "ready"
	StatusFailed  = "failed"
)

// SnapshotRequest asks for a parent to be booted and saved.
type SnapshotRequest struct {
	Tag           string                  `json:"tag" doc:"1 to 64 letters, digits, hyphens and underscores"`
	From          string                  `json:"from,omitempty" doc:"A snapshot to add a layer to. With other vcpus or memory_mib, its disk is booted cold"`
	Image         string                  `json:"image,omitempty" doc:"An OCI image as the base: a registry's reference, or upload: and the id of a docker save file, or of a tar of a layout or of a root file system"`
	ImageName     string                  `json:"image_name,omitempty" doc:"Which of an upload's images, if it has several"`
	RegistryAuth  *RegistryAuth           `json:"registry_auth,omitempty"`
	RegistryAuths map[string]RegistryAuth `json:"registry_auths,omitempty" doc:"For a build that asks several registries: by the host of each"`
	Debian        string                  `json:"debian,omitempty" doc:"The release of the default image: 12 or bookworm, which is the default, or 13 or trixie"`
	Labels        map[string]string       `json:"labels,omitempty"`
	Kernel        string                  `json:"kernel,omitempty" doc:"A kernel on the daemon's host, in place of forkd's own"`
	RootFS        string                  `json:"rootfs,omitempty" doc:"An ext4 image on the daemon's host, in place of the default. It is copied, and never written"`
	VCPUs         *int                    `json:"vcpus,omitempty" minimum:"1" doc:"Default 1"`
	MemoryMiB     *int64                  `json:"memory_mib,omitempty" minimum:"1" doc:"Default 512"`
	DiskMiB       *int64                  `json:"disk_mib,omitempty" minimum:"1" doc:"The private disk, which is sparse. Default 10240"`
	Env           map[string]string       `json:"env,omitempty"`
	Workdir       string                  `json:"workdir,omitempty" doc:"Where commands start. It is made if it is missing"`
	User          string                  `json:"user,omitempty" doc:"Who runs warm, start, ready and the commands of sandboxes. Steps run as root"`

	Packages         []string `json:"packages,omitempty" doc:"Debian packages, which the host downloads"`
	Copy             []Copy   `json:"copy,omitempty" doc:"Steps that follow the packages"`
	Run              []string `json:"run,omitempty" doc:"Shell commands: steps that follow the copies"`
	Steps            []Step   `json:"steps,omitempty" doc:"Copies and commands in any order, after those of copy and run"`
	Warm             string   `json:"warm,omitempty" doc:"Python to run in the warm interpreter after the steps"`
	Start            string   `json:"start,omitempty" doc:"A server's shell command. It runs on in every sandbox"`
	Ready            string   `json:"ready,omitempty" doc:"A shell command that is repeated until it succeeds"`
	ReadyTimeoutSecs float64  `json:"ready_timeout_secs,omitempty" minimum:"0" maximum:"86400" doc:"Default 300"`

	Dockerfile     string            `json:"dockerfile,omitempty" doc:"The text of one, in place of a base and steps"`
	DockerfileName string            `json:"dockerfile_name,omitempty" doc:"What errors call it. Default Dockerfile"`
	Compose        string            `json:"compose,omitempty" doc:"The path of a Compose file in the context, in place of a base and steps"`
	ComposeTexts   []string          `json:"compose_texts,omitempty" maxItems:"16" doc:"Compose files to merge in order, and to read in the place of that one"`
	ComposeEnv     map[string]string `json:"compose_env,omitempty" doc:"The variables that it may use, beside those of its .env"`
	Context        string            `json:"context,omitempty" doc:"The upload that a Dockerfile copies from, or that has the Compose project"`
	BuildArgs      map[string]string `json:"build_args,omitempty"`
	Target         string            `json:"target,omitempty" doc:"The Dockerfile's stage to build. Default the last"`
	BuildContexts  map[string]string `json:"build_contexts,omitempty" doc:"What stands in for images, by their names: snapshot://TAG, docker-image://REFERENCE, or upload: and an id, with #NAME to pick one of its images"`
	Secrets        map[string][]byte `json:"secrets,omitempty" doc:"What a RUN can mount, by id. They are never stored"`
	Entrypoint     bool              `json:"entrypoint,omitempty" doc:"Start the image's ENTRYPOINT and CMD as the server, and wait for its HEALTHCHECK"`

	Reuse   bool  `json:"reuse,omitempty" doc:"Answer 200 if the tag was built from the same inputs, and replace it if it was built from others"`
	NoCache bool  `json:"no_cache,omitempty" doc:"Do every step again"`
	Wait    *bool `json:"wait,omitempty" doc:"With false, the reply is 202 at once, and the log tells the outcome"`

	RW           bool   `json:"rw,omitempty" doc:"No effect: every guest's root is writable"`
	Tap          string `json:"tap,omitempty" doc:"No effect: every guest has a link of its own"`
	BootWaitSecs *int   `json:"boot_wait_secs,omitempty" minimum:"0" maximum:"60" doc:"No effect: the snapshot is taken when the guest is ready"`
}

// RegistryAuth is a user and a password, or a bearer token. It serves one build, and is never stored.
type RegistryAuth struct {
	Username      string `json:"username,omitempty"`
	Password      string `json:"password,omitempty"`
	Token         string `json:"token,omitempty"`
	IdentityToken string `json:"identity_token,omitempty" doc:"What some registries give docker login in place of a password"`
}

// Copy unpacks an upload in the guest.
type Copy struct {
	Upload string `json:"upload"`
	To     string `json:"to" doc:"A directory, which is made if it is missing. A relative one is under workdir"`
	Owner  string `json:"owner,omitempty" doc:"USER or USER:GROUP. Default root"`
}

// Step has one of its fields set.
type Step struct {
	Run  string `json:"run,omitempty"`
	Copy *Copy  `json:"copy,omitempty"`
}

// Upload names a tar that was sent for a build.
type Upload struct {
	Upload string `json:"upload" doc:"sha256: and the digest of the tar"`
}

// The values of BuildEvent.Type.
const (
	BuildLog   = "log"
	BuildDone  = "done"
	BuildError = "error"
)

// BuildEvent is one line of a build's log. The last is done or error.
type BuildEvent struct {
	Type     string        `json:"type" enum:"log,done,error"`
	Text     string        `json:"text,omitempty"`
	Offset   int64         `json:"offset,omitempty" doc:"Where to resume after this text"`
	Snapshot *Snapshot     `json:"snapshot,omitempty"`
	Error    string        `json:"error,omitempty"`
	Code     errdefs.Class `json:"code,omitempty"`
}

// Snapshot is a saved machine.
type Snapshot struct {
	Tag           string            `json:"tag"`
	Dir           string            `json:"dir"`
	CreatedAtUnix int64             `json:"created_at_unix"`
	Status        string            `json:"status" enum:"writing,ready,failed"`
	Bootable      bool              `json:"bootable" doc:"Whether children can be spawned from it on this host without cold"`
	Stale         bool              `json:"stale,omitempty" doc:"It was built with another VMM, CPU or agent. The next spawn remakes it from its disk and recipe"`
	Warning       string            `json:"warning,omitempty" doc:"Why it is not bootable, or that its disk may be behind its memory"`
	Hypervisor    string            `json:"hypervisor,omitempty"`
	VCPUs         int               `json:"vcpus,omitempty"`
	MemoryMiB     int64             `json:"memory_mib,omitempty"`
	DiskMiB       int64             `json:"disk_mib,omitempty"`
	Labels        map[string]string `json:"labels,omitempty"`
	ExpiresAtUnix float64           `json:"expires_at_unix,omitempty"`
	Shared        bool              `json:"shared,omitempty" doc:"It is the administrator's, and every tenant may use it"`
	Size          *Size             `json:"size,omitempty" doc:"Only in a list that was asked for with sizes"`

	BranchedFrom      string `json:"branched_from,omitempty" doc:"A sandbox's id, or compact: and a tag"`
	PauseMS           *int64 `json:"pause_ms,omitempty" doc:"How long the branch stopped its source"`
	PauseMicros       int64  `json:"pause_us,omitempty" doc:"The same, in microseconds"`
	StoredBytes       *int64 `json:"stored_bytes,omitempty" doc:"The memory and disk that the branch stored, in any mode"`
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
	Tag     string            `json:"tag,omitempty" doc:"Default: branch- and 16 random digits"`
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
	Tag                 string         `json:"tag"`
	Dir                 string         `json:"dir"`
	CreatedAtUnix       int64          `json:"created_at_unix"`
	MemoryLogicalBytes  int64          `json:"memory_logical_bytes"`
	MemoryPhysicalBytes int64          `json:"memory_physical_bytes"`
	VMStateBytes        int64          `json:"vmstate_bytes"`
	ChainDepth          int            `json:"chain_depth" doc:"Its layers above the base; compaction lowers it"`
	ParentTag           string         `json:"parent_tag,omitempty" doc:"The nearest ancestor that has a tag"`
	ParentContentHash   string         `json:"parent_content_hash,omitempty" doc:"The SHA-256 of the memory in the parent's top layer"`
	DiskPhysicalBytes   int64          `json:"disk_physical_bytes"`
	Dependents          []string       `json:"dependents"`
	Ancestors           []string       `json:"ancestors"`
	ImageConfig         map[string]any `json:"image_config,omitempty" doc:"Of the image or the Dockerfile that it was built from, as Docker writes it"`
}
