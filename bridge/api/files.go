package api

import "github.com/forkd/forkd/core/errdefs"

// The types of a FileEntry.
const (
	TypeFile    = "file"
	TypeDir     = "dir"
	TypeSymlink = "symlink"
	TypeOther   = "other"
)

// FileEntry describes a file in a sandbox.
type FileEntry struct {
	Name         string  `json:"name"`
	Path         string  `json:"path" doc:"Absolute"`
	PathBase64   []byte  `json:"path_base64,omitempty" doc:"The exact path, if it is not UTF-8"`
	Type         string  `json:"type" enum:"file,dir,symlink,other"`
	Size         int64   `json:"size"`
	Mode         uint32  `json:"mode" doc:"The bits that chmod sets"`
	Owner        string  `json:"owner" doc:"A name, or a number where the guest has none"`
	Group        string  `json:"group"`
	ModifiedUnix float64 `json:"modified_unix"`
	Target       string  `json:"target,omitempty" doc:"What a symbolic link holds"`
}

// MoveRequest renames a file or directory.
type MoveRequest struct {
	From    string `json:"from"`
	To      string `json:"to" doc:"The whole new path"`
	User    string `json:"user,omitempty"`
	Service string `json:"service,omitempty" doc:"In a sandbox: the Compose service whose container has the file"`
}

// MkdirRequest makes a directory and its parents.
type MkdirRequest struct {
	Path    string `json:"path"`
	User    string `json:"user,omitempty"`
	Service string `json:"service,omitempty" doc:"In a sandbox: the Compose service whose container has the directory"`
}

// FileEvent is one line of a watch.
type FileEvent struct {
	Type       string        `json:"type" enum:"ready,created,modified,removed,overflow,error"`
	Path       string        `json:"path,omitempty"`
	PathBase64 []byte        `json:"path_base64,omitempty" doc:"The exact path, if it is not UTF-8"`
	Error      string        `json:"error,omitempty"`
	Code       errdefs.Class `json:"code,omitempty"`
}

// IgnoreRequest asks which files a build's ignore file leaves out, so that those are never uploaded.
type IgnoreRequest struct {
	File  []byte   `json:"file" doc:"The content of a .forkdignore or .dockerignore"`
	Paths []string `json:"paths" nullable:"false" maxItems:"1000" doc:"From that file's directory, with slashes"`
}

// IgnoreResult answers an IgnoreRequest.
type IgnoreResult struct {
	Ignored    []bool `json:"ignored" doc:"For each path"`
	Exceptions bool   `json:"exceptions" doc:"A pattern starts with !, so an ignored directory may hold files that are not"`
}
