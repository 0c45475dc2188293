//go:build !windows

package cli

// obeyEscapes has nothing to do where terminals always do.
func obeyEscapes() (restore func()) { return func() {} }
