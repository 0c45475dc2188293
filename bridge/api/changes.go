package api

// Change is a file that differs, or a directory that is empty or has another mode.
type Change struct {
	Path     string `json:"path" doc:"Begins with the path that was asked for"`
	Change   string `json:"change" enum:"added,modified,deleted"`
	Patch    string `json:"patch,omitempty" doc:"For git apply, in the directory that was asked for"`
	TooLarge bool   `json:"too_large,omitempty" doc:"Its patch is left out for its size"`
}

// DiffOptions are the query of a diff.
type DiffOptions struct {
	Path    string   `query:"path" doc:"A directory. Default /"`
	Against string   `query:"against" doc:"A sandbox's id or a tag. Default: where it was spawned or forked"`
	Exclude []string `query:"exclude,explode" doc:"Patterns as in .gitignore"`
}

// MergeRequest names the changes to take.
type MergeRequest struct {
	From    string   `json:"from" doc:"A sandbox, which stays as it is"`
	Path    string   `json:"path,omitempty" doc:"A directory. Default /"`
	Exclude []string `json:"exclude,omitempty" doc:"Patterns as in .gitignore"`
}

// MergeResult lists what a merge has changed.
type MergeResult struct {
	Applied []Change `json:"applied"`
}

// Conflict is a file that stands in the way of a merge.
type Conflict struct {
	Path   string `json:"path"`
	Reason string `json:"reason" doc:"\"here\" is the sandbox that is merged into"`
}
