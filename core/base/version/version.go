// Package version holds forkd's version, which the Python package shares.
package version

// Version is this release.
const Version = "0.1.0"
