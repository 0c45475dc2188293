// Package integration tests the daemon through its API, in one process and on fake backends. See package daemontest.
package integration
