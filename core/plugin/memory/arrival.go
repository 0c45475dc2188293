package memory

// ArrivalAsk is a line of JSON to a view's arrival socket. It asks for a range of one of the files that are arriving.
type ArrivalAsk struct {
	Path   string `json:"path"`
	Offset int64  `json:"offset"`
	Length int64  `json:"length"`
}

// ArrivalAnswer is the line that comes back. Without an error, the range can be read.
type ArrivalAnswer struct {
	// Whole means that the file needs no more asks.
	Whole bool   `json:"whole,omitempty"`
	Error string `json:"error,omitempty"`
	// Again means that the same ask may succeed later, as it may after a connection has failed.
	Again bool `json:"again,omitempty"`
}
