package vmm

import (
	"bytes"
	"encoding/json"
	"errors"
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
	// Trapped says that it cannot get a guest without the run of the plugin that started it.
	Trapped bool `json:"trapped,omitempty"`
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
	file, err := os.OpenFile(v.recordPath, os.O_WRONLY|os.O_CREATE|os.O_APPEND, 0o600)
	if err != nil {
		return err
	}
	_, err = file.Write(append([]byte{'\n'}, line...))
	return errors.Join(err, file.Close())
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
