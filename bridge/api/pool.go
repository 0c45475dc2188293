package api

// Pool is the children of one snapshot that are kept ready.
type Pool struct {
	Tag     string `json:"tag"`
	Size    int    `json:"size"`
	Ready   int    `json:"ready"`
	Warning string `json:"warning,omitempty" doc:"Why it is not being filled"`
}

// PoolRequest sets the size of a pool.
type PoolRequest struct {
	Size int `json:"size" minimum:"0" doc:"0 keeps none"`
}
