package api

// Base64 as an ExecRequest's Encoding carries any bytes.
const Base64 = "base64"

// Shell returns the arguments that run a script in bash, or in sh where the image has no bash.
func Shell(script string) []string {
	return []string{"/bin/sh", "-c", `command -v bash >/dev/null && exec bash -c "$1"; exec sh -c "$1"`, "sh", script}
}

// ExecRequest runs a program, without a shell.
type ExecRequest struct {
	Args        []string          `json:"args" nullable:"false"`
	TimeoutSecs *float64          `json:"timeout_secs,omitempty" minimum:"0" maximum:"31536000" doc:"Default 30. 0 is no limit"`
	Env         map[string]string `json:"env,omitempty"`
	Cwd         string            `json:"cwd,omitempty" doc:"Default: the snapshot's, or the user's home"`
	User        string            `json:"user,omitempty" doc:"A name or uid, with an optional :group. Default: the snapshot's, or root"`
	Service     string            `json:"service,omitempty" doc:"The Compose service in whose container it runs"`
	Session     string            `json:"session,omitempty" doc:"The shell session that runs the command line, which is then the only element of args"`
	Stdin       string            `json:"stdin,omitempty"`
	Encoding    string            `json:"encoding,omitempty" enum:"utf-8,base64" doc:"Of stdin and both outputs. Default utf-8"`
}

// Ending is how a command or a piece of code ended.
type Ending struct {
	ExitCode   int     `json:"exit_code" doc:"-N after signal N; 124 after a timeout; 126 if the program cannot be run, and 127 if it is not found"`
	TimedOut   bool    `json:"timed_out"`
	OOMKilled  bool    `json:"oom_killed"`
	Truncated  bool    `json:"truncated" doc:"Output past limits.output_bytes was dropped"`
	DurationMS float64 `json:"duration_ms"`
}

// ExecResult is a command's output and end.
type ExecResult struct {
	Stdout string `json:"stdout"`
	Stderr string `json:"stderr"`
	Ending
}

// EvalRequest runs Python in the warm interpreter.
type EvalRequest struct {
	Code        string   `json:"code" doc:"Statements. Variables last from call to call"`
	AsValue     bool     `json:"as_value,omitempty" doc:"The result is the value in Transit's verbose JSON, in place of its repr"`
	Title       string   `json:"title,omitempty" doc:"What the history says in place of the code"`
	TimeoutSecs *float64 `json:"timeout_secs,omitempty" minimum:"0" maximum:"31536000" doc:"Default 30. 0 is no limit"`
}

// EvalResult is what the code gave.
type EvalResult struct {
	Result    *string          `json:"result" doc:"The repr of a final expression that is not None"`
	Error     *string          `json:"error" doc:"Type: message"`
	Traceback *string          `json:"traceback"`
	Stdout    string           `json:"stdout"`
	Stderr    string           `json:"stderr"`
	Outputs   []map[string]any `json:"outputs" doc:"In display order. Each maps MIME types to data, binary in base64"`
	Ending
}

// Pong answers a ping.
type Pong struct {
	Pong         bool   `json:"pong"`
	NumpyVersion string `json:"numpy_version" doc:"Or not-installed"`
	Pid          int    `json:"pid" doc:"The warm interpreter's, in the guest"`
	AgentLang    string `json:"agent_lang"`
	WarmupReady  bool   `json:"warmup_ready"`
}
