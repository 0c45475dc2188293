package api

// PortRequest publishes a guest's TCP port on the daemon's host.
type PortRequest struct {
	Port     int    `json:"port" minimum:"1" maximum:"65535"`
	HostAddr string `json:"host_addr,omitempty" doc:"Default 127.0.0.1:0, a free port on loopback"`
}

// Port is one that is published.
type Port struct {
	Port     int    `json:"port"`
	HostAddr string `json:"host_addr" doc:"It wants no token"`
	URL      string `json:"url" doc:"For a browser, through the daemon. It holds a key to this port alone"`
}
