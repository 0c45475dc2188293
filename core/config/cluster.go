package config

import (
	"errors"
	"fmt"
	"io"
	"strings"
)

// S3 is how S3-compatible storage is reached. What is empty comes from the environment, or from the files of the aws command.
type S3 struct {
	Endpoint, Region             string
	AccessKeyID, SecretAccessKey string
	// InstanceRole allows a call to the host's metadata service.
	InstanceRole *bool
}

// Format keeps the keys out of logs and errors.
func (s S3) Format(w fmt.State, _ rune) { _, _ = io.WriteString(w, s.Endpoint) }

// Cluster makes the daemon one node of many, if Store is set.
type Cluster struct {
	// Store is the URL under which the nodes keep their snapshots.
	Store string
	// Node is this host's name in Kubernetes, or empty for its host name.
	Node string
	// Listen takes the other nodes' calls, and Address is where they reach that. Empty, it is the same.
	Listen, Address string
	Namespace       string
	// Kubeconfig is empty in a pod.
	Kubeconfig string
	// LeaseSecs is how long a node may be silent before it counts as lost.
	LeaseSecs int
}

func parseText(text string) (string, error) { return strings.TrimSpace(text), nil }

func parseStore(text string) (string, error) {
	scheme, rest, _ := strings.Cut(strings.TrimRight(text, "/"), "://")
	if (scheme != "s3" && scheme != "oci") || rest == "" || strings.ContainsAny(rest, " @?#") {
		return "", errors.New("want s3://bucket/path or oci://registry/repository")
	}
	return scheme + "://" + rest, nil
}
