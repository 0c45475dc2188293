package api

import "github.com/forkd/forkd/core/errdefs"

// StoreAccess is how a store is reached.
type StoreAccess struct {
	Endpoint string `json:"endpoint,omitempty" doc:"That of S3-compatible storage"`
	Region   string `json:"region,omitempty"`
	Key      string `json:"key,omitempty" doc:"S3's access key, or a registry's user"`
	Secret   string `json:"secret,omitempty" doc:"S3's secret key, or a registry's password"`
	Token    string `json:"token,omitempty" doc:"S3's session token, or a registry's bearer token"`
}

// PushRequest says where to store a snapshot.
type PushRequest struct {
	URL    string       `json:"url" doc:"s3://bucket/path/name or oci://registry/repository:tag"`
	Access *StoreAccess `json:"access,omitempty" doc:"Default: the daemon's own"`
	Verify bool         `json:"verify,omitempty" doc:"Read back what the store has, and send again what is damaged"`
}

// PullRequest says which stored snapshot to add.
type PullRequest struct {
	URL     string       `json:"url" doc:"s3://bucket/path/name or oci://registry/repository:tag"`
	Access  *StoreAccess `json:"access,omitempty" doc:"Default: the daemon's own"`
	Tag     string       `json:"tag,omitempty" doc:"Default: the tag that it was pushed from"`
	Replace bool         `json:"replace,omitempty" doc:"Take the tag from a snapshot that has it"`
	Lazy    bool         `json:"lazy,omitempty" doc:"With the memory backend uffd, end before the memory has arrived"`
}

// The types of a TransferEvent.
const (
	TransferProgress = "progress"
	TransferDone     = "done"
	TransferError    = "error"
)

// TransferEvent is a line in the reply to a push or a pull.
type TransferEvent struct {
	Type       string        `json:"type" enum:"progress,done,error"`
	TotalBytes int64         `json:"total_bytes" doc:"Of the files that it covers"`
	DoneBytes  int64         `json:"done_bytes"`
	MovedBytes int64         `json:"moved_bytes" doc:"What has crossed the network"`
	Snapshot   *Snapshot     `json:"snapshot,omitempty"`
	Error      string        `json:"error,omitempty"`
	Code       errdefs.Class `json:"code,omitempty"`
}
