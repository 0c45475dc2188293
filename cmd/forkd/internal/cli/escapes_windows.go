package cli

import (
	"os"

	"golang.org/x/sys/windows"
)

// obeyEscapes makes the console act on a guest's escape sequences.
func obeyEscapes() (restore func()) {
	console := windows.Handle(os.Stdout.Fd())
	var mode uint32
	if windows.GetConsoleMode(console, &mode) != nil {
		return func() {}
	}
	_ = windows.SetConsoleMode(console, mode|windows.ENABLE_VIRTUAL_TERMINAL_PROCESSING)
	return func() { _ = windows.SetConsoleMode(console, mode) }
}
