// Package kubernetes has the deployment's files, for the tests and `make cluster`.
package kubernetes

import "embed"

// Files has the manifests, which apply in the order of their names, and what goes into the image.
//
//go:embed *.yaml Dockerfile
var Files embed.FS
