// Package e2e tests the built programs on real VMs, as a user would drive them.
// The same tests run for each hypervisor, and share one parent.
package e2e
