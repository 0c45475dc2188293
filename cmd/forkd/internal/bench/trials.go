package bench

import (
	"context"
	"fmt"
	"os"
	"runtime"
	"time"

	"golang.org/x/sync/errgroup"

	"github.com/forkd/forkd/core/vm"
)

const (
	// tick is the unit of the kernel's counts of CPU time.
	tick = 10 * time.Millisecond
	// The host is quiet when it has spent at most one tick of a quietWindow. One that never is gets quietPatience.
	quietWindow, quietPatience = 6 * tick, time.Second
)

// busyTime is the CPU time of the whole host so far.
func busyTime() time.Duration {
	var user, nice, system, idle, waiting, interrupts, deferred time.Duration
	text, _ := os.ReadFile("/proc/stat")
	_, _ = fmt.Sscanf(string(text), "cpu %d %d %d %d %d %d %d", &user, &nice, &system, &idle, &waiting, &interrupts, &deferred)
	return (user + nice + system + interrupts + deferred) * tick
}

// settle keeps one trial's clean-up out of the next one's time.
func settle() {
	for began := time.Now(); time.Since(began) < quietPatience; {
		before := busyTime()
		if time.Sleep(quietWindow); busyTime()-before <= tick {
			return
		}
	}
}

// awaitRestock follows a start. The daemon replaces its spare VMMs a little later, which must not fall into the next trial.
func awaitRestock(began time.Time) { time.Sleep(min(time.Since(began), vm.MaxRestockDelay)) }

// time adds a sample of work that starts so many children.
func (s *Series) time(children int, work func() error) error {
	settle()
	busy, began := busyTime(), time.Now()
	if err := work(); err != nil {
		return fmt.Errorf("%s: %w", s.Name, err)
	}
	s.add(milliseconds(time.Since(began)))
	s.busy, s.children = s.busy+busyTime()-busy, s.children+children
	s.CPUPerChildMS = milliseconds(s.busy) / float64(s.children)
	return nil
}

func milliseconds(d time.Duration) float64 { return d.Seconds() * 1000 }

// alternate runs each once in every round, and starts each round with the next, so that none always follows another.
func alternate(ctx context.Context, rounds int, trials ...func() error) error {
	for round := range rounds {
		for i := range trials {
			if err := context.Cause(ctx); err != nil {
				return err
			}
			if err := trials[(round+i)%len(trials)](); err != nil {
				return err
			}
		}
	}
	return nil
}

// inParallel keeps every CPU busy while some guests wait.
func inParallel(count int, work func(i int) error) error {
	var group errgroup.Group
	group.SetLimit(2 * runtime.GOMAXPROCS(0))
	for i := range count {
		group.Go(func() error { return work(i) })
	}
	return group.Wait()
}

// fewSamples is for a case that takes seconds.
func (o Options) fewSamples() int { return (o.Samples + 4) / 5 }
