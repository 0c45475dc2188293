// Package templates holds the templates that come with forkd.
package templates

import "embed"

// Files has one for each, named after its tag.
//
//go:embed *.yaml
var Files embed.FS
