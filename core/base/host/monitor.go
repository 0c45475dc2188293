package host

import "os"

// SlowRuntimeMonitor has Go's monitor thread wake every millisecond while the process works, and not every 20 microseconds.
// In a process that does little at a time, those wake-ups are up to half of its CPU time.
//
// It sets the timer slack of the second thread, which is that monitor. Only root may, and nothing depends on it.
func SlowRuntimeMonitor() {
	tasks, err := os.Open("/proc/self/task")
	if err != nil {
		return
	}
	defer tasks.Close()
	if oldest, _ := tasks.Readdirnames(2); len(oldest) == 2 {
		_ = os.WriteFile("/proc/"+oldest[1]+"/timerslack_ns", []byte("1000000"), 0)
	}
}
