package vmm

import (
	"bytes"
	"encoding/json"
	"os"

	"github.com/forkd/forkd/core/plugin/hypervisor"
	"github.com/forkd/forkd/core/plugin/network"
	"github.com/forkd/forkd/plugins/hypervisor/internal/jail"
)

// record is what a later run of the plugin needs. It is not synced: a VMM does not outlive the host.
type record struct {
	Dir     string        `json:"dir"`
	Process identity      `json:"process"`
	Link    *network.Link `json:"link"`
	Cgroups []string      `json:"cgroups,omitempty"`
	// User is zero for a VMM that is in no jail.
	User  jail.User         `json:"user,omitzero"`
	Rates *hypervisor.Rates `json:"rates,omitzero"`
	// InheritsSockets says that they are beside the log, also if it is in a jail.
	InheritsSockets bool `json:"inherits_sockets,omitempty"`
	// Trapped says that it cannot get a guest without the run of the plugin that started it.
	Trapped bool `json:"trapped,omitempty"`
	// Suspended says that its process is stopped, and waits for a load that only the run which started it can finish.
	Suspended bool `json:"suspended,omitempty"`
	// Starting is set while its process or its guest is being started.
	Starting bool `json:"starting,omitempty"`
	// MemoryBytes is 0 until the VMM has a guest.
	MemoryBytes int64 `json:"memory_bytes"`
}

// save appends a line, which is cheaper than replacing the file. The break before it ends any line that was cut short.
func (v *VMM) save() error {
	line, err := json.Marshal(v.record)
	if err != nil {
		return err
	}
	if v.recordFile == nil {
		if v.recordFile, err = os.OpenFile(v.recordPath, os.O_WRONLY|os.O_CREATE|os.O_APPEND, 0o600); err != nil {
			return err
		}
	}
	if _, err = v.recordFile.Write(append([]byte{'\n'}, line...)); v.MemoryBytes != 0 { // it changes no more
		v.closeRecord()
	}
	return err
}

func (v *VMM) closeRecord() {
	v.recordFile.Close()
	v.recordFile = nil
}

// load takes the last whole line, and reports whether there was one.
func (v *VMM) load() (found bool) {
	content, _ := os.ReadFile(v.recordPath)
	for line := range bytes.Lines(content) {
		var saved record
		if json.Unmarshal(line, &saved) == nil {
			v.record, found = saved, true
		}
	}
	return found
}
