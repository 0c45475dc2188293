package sandbox

import "time"

// leastAfterWaking is how long a sandbox whose time to live stands still during a pause has once it is woken.
const leastAfterWaking = 5 * time.Minute

// Lifecycle changes what a sandbox's time to live means. With the zero value it ends in a kill, also during a pause.
type Lifecycle struct {
	// RunningOnly spares a paused sandbox, and starts its time afresh when it wakes.
	RunningOnly bool `json:"running_only,omitempty"`
	// Pause takes the place of the kill. It needs RunningOnly.
	Pause bool `json:"pause,omitempty"`
	// The rest is kept for whoever wakes it: whether traffic should, and whether to boot it from its disk after a pause at its deadline, and now.
	WakeOnTraffic     bool `json:"wake_on_traffic,omitempty"`
	BootAfterDeadline bool `json:"boot_after_deadline,omitempty"`
	Boot              bool `json:"boot,omitempty"`
}

// expiry returns when it is to be killed, and when paused. Zero is never.
func (r Record) expiry() (kill, pause time.Time) {
	switch {
	case r.Lifecycle.Pause && r.State == Running:
		pause = r.ExpiresAt
	case !r.Lifecycle.Pause && (!r.Lifecycle.RunningOnly || r.State != Paused):
		kill = r.ExpiresAt
	}
	return kill, pause
}

// restartClock is for a sandbox that did not run until now.
func (r *Record) restartClock() {
	if r.Lifecycle.Boot = false; r.Lifecycle.RunningOnly && r.TTL > 0 {
		r.setTTL(max(r.TTL, leastAfterWaking))
	}
}
