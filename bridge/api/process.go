package api

import "github.com/forkd/forkd/core/errdefs"

// ProcessRequest starts a command or a piece of code that runs on without its caller.
type ProcessRequest struct {
	Args        []string          `json:"args,omitempty"`
	Code        *string           `json:"code,omitempty" doc:"Python for the warm interpreter, in place of args"`
	Env         map[string]string `json:"env,omitempty"`
	Cwd         string            `json:"cwd,omitempty"`
	User        string            `json:"user,omitempty"`
	Service     string            `json:"service,omitempty" doc:"The Compose service in whose container it runs"`
	Session     string            `json:"session,omitempty" doc:"The shell session that runs the command line, which is then the only element of args"`
	Stdin       bool              `json:"stdin,omitempty" doc:"Keep standard input open"`
	PTY         *Window           `json:"pty,omitempty" doc:"Give it a terminal of this size"`
	TimeoutSecs float64           `json:"timeout_secs,omitempty" minimum:"0" maximum:"31536000" doc:"Default 0, which is no limit"`
}

// Window is a terminal's size.
type Window struct {
	Cols int `json:"cols" minimum:"1" maximum:"65535"`
	Rows int `json:"rows" minimum:"1" maximum:"65535"`
}

// Process is a command or a piece of code in a guest.
type Process struct {
	ID            string       `json:"id"`
	Pid           int          `json:"pid" doc:"In the guest. 0 for code, and for a program that could not start"`
	Args          []string     `json:"args" doc:"Cut to 512 bytes"`
	Kind          string       `json:"kind" enum:"command,code,service"`
	PTY           bool         `json:"pty"`
	Running       bool         `json:"running"`
	StartedAtUnix float64      `json:"started_at_unix"`
	Epoch         uint64       `json:"epoch" doc:"The sandbox's, which the offsets belong to"`
	OutputOffset  uint64       `json:"output_offset" doc:"How much it has written"`
	InputOffset   uint64       `json:"input_offset" doc:"How much input it has taken"`
	Exit          *ProcessExit `json:"exit"`
}

// ProcessExit is how a process ended.
type ProcessExit struct {
	_          struct{} `nullable:"true"`
	ExitCode   int      `json:"exit_code" doc:"-N after signal N; 124 after a timeout; 126 if the program cannot be run, and 127 if it is not found"`
	TimedOut   bool     `json:"timed_out"`
	OOMKilled  bool     `json:"oom_killed"`
	DurationMS float64  `json:"duration_ms"`
	Error      *string  `json:"error" doc:"Why it could not start or finish, when its output does not say"`
	HasResult  bool     `json:"has_result" doc:"The code ended in an expression whose value is not None"`
}

// InputRequest is data for a process's standard input.
type InputRequest struct {
	Data   []byte  `json:"data,omitempty"`
	Close  bool    `json:"close,omitempty" doc:"End the input after the data"`
	Offset *uint64 `json:"offset,omitempty" doc:"That of the first byte, which makes the call safe to repeat. By default the data is appended"`
}

// InputResult says how far a process's input has come.
type InputResult struct {
	Offset uint64 `json:"offset"`
	Closed bool   `json:"closed" doc:"It takes no more"`
}

// SignalRequest names a signal.
type SignalRequest struct {
	Signal any `json:"signal" doc:"A name such as TERM, or a number"`
}

// The streams of a process, as the first byte of a binary message.
const (
	StreamStdout byte = iota
	StreamStderr
	StreamResult
	StreamError
	StreamTraceback
	StreamDisplay
	StreamStdin = StreamStdout
)

// The figures of the websocket protocol.
const (
	// Subprotocol is what a browser offers, beside TokenSubprotocol followed by the token.
	Subprotocol      = "forkd.v1"
	TokenSubprotocol = "forkd.token."
	// OutputHeaderBytes are a stream's byte and a big-endian offset.
	OutputHeaderBytes = 9
	// InputWindowBytes is how much input the daemon holds for a connection.
	InputWindowBytes = 4 << 20
)

// The types of the messages on a stream.
const (
	MessageStart      = "start"
	MessageAttach     = "attach"
	MessageCloseStdin = "close_stdin"
	MessageSignal     = "signal"
	MessageResize     = "resize"
	MessageKill       = "kill"
	MessageAck        = "ack"

	MessageAttached = "attached"
	MessageGap      = "gap"
	MessageInput    = "input"
	MessageScreen   = "screen"
	MessageExit     = "exit"
	MessageError    = "error"
)

// StreamRequest is a client's text message. Its type says which fields count.
type StreamRequest struct {
	Type string `json:"type"`
	ProcessRequest
	Process     string  `json:"process,omitempty"`
	Offset      uint64  `json:"offset,omitempty"`
	InputOffset *uint64 `json:"input_offset,omitempty"`
	Epoch       *uint64 `json:"epoch,omitempty"`
	Ack         bool    `json:"ack,omitempty"`
	Screen      *Window `json:"screen,omitempty"`
	Signal      any     `json:"signal,omitempty"`
	Cols        int     `json:"cols,omitempty"`
	Rows        int     `json:"rows,omitempty"`
}

// StreamReply is the daemon's text message. Its type says which fields are there.
type StreamReply struct {
	Type    string   `json:"type"`
	Process *Process `json:"process,omitempty"`
	*Gap
	*Screen
	*InputResult
	*ProcessExit
	Code errdefs.Class `json:"code,omitempty"`
}

// Screen is what a terminal shows.
type Screen struct {
	// Scrolled has the lines that have left the top since the last message.
	Scrolled [][]Span `json:"scrolled"`
	Lines    [][]Span `json:"lines"`
	// These modes change what keys and pastes must send.
	ApplicationKeys bool `json:"application_keys"`
	BracketedPaste  bool `json:"bracketed_paste"`
}

// Span is text of one style. A colour is a number below 16, or #rrggbb.
type Span struct {
	Text string `json:"text"`
	// Cells is the width of a character that is not ASCII.
	Cells      int      `json:"cells,omitempty"`
	Foreground string   `json:"foreground,omitempty"`
	Background string   `json:"background,omitempty"`
	Styles     []string `json:"styles,omitempty"`
}

// Gap is output that is gone.
type Gap struct {
	From uint64 `json:"from"`
	To   uint64 `json:"to"`
}

// Event is a message of /v1/events.
type Event struct {
	// Type is "ready", or such as "sandbox.created".
	Type     string    `json:"type"`
	ID       string    `json:"id,omitempty"`
	Sandbox  *Sandbox  `json:"sandbox,omitempty"`
	Tag      string    `json:"tag,omitempty"`
	Snapshot *Snapshot `json:"snapshot,omitempty"`
}
