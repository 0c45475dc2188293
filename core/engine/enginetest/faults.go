package enginetest

import (
	"cmp"
	"context"
	"fmt"
	"slices"
	"strings"
	"sync"
	"time"

	"google.golang.org/protobuf/reflect/protoreflect"
	"google.golang.org/protobuf/reflect/protoregistry"

	"github.com/forkd/forkd/core/errdefs"
)

// ErrInjected is what a fault fails with by default. Only its text and class reach core.
var ErrInjected = errdefs.Internal.Errorf("an injected failure")

// Fault says which calls of a backend go wrong, and how. With neither Block nor Delay, they fail.
type Fault struct {
	// Method is such as "Hypervisor.Stop", "Storage.SealDisk", "Memory.Prepare" or "Network.Bind".
	Method string
	// Instance narrows it to the calls about one VM.ID, and When to those for which it returns true.
	Instance string
	When     func() bool
	// Skip lets so many calls pass first. Times is how many are then hit, with 0 for all.
	Skip, Times int
	// After lets the backend act first, as when only its reply is lost.
	After bool
	// Block holds a call until Clear, and Delay for a time. It then goes on, unless Err is set.
	Block bool
	Delay time.Duration
	Err   error
}

// Injection is a fault that is in force.
type Injection struct {
	// Reached is closed when the first call is hit.
	Reached chan struct{}

	fault   Fault
	faults  *Faults
	cleared chan struct{}
	seen    int
}

// Faults stand between core and the fakes.
type Faults struct {
	mu       sync.Mutex
	injected []*Injection
	calls    map[string]int
}

func checkMethod(method string) {
	service, _, _ := strings.Cut(method, ".")
	if _, err := protoregistry.GlobalFiles.FindDescriptorByName(protoreflect.FullName("forkd." + strings.ToLower(service) + ".v1." + method)); err != nil {
		panic(fmt.Sprintf("no backend has the method %q", method))
	}
}

// Inject applies to the calls that begin from now on.
func (f *Faults) Inject(fault Fault) *Injection {
	checkMethod(fault.Method)
	if !fault.Block && fault.Delay == 0 {
		fault.Err = cmp.Or(fault.Err, ErrInjected)
	}
	injection := &Injection{Reached: make(chan struct{}), fault: fault, faults: f, cleared: make(chan struct{})}
	f.mu.Lock()
	defer f.mu.Unlock()
	f.injected = append(f.injected, injection)
	return injection
}

// Fail fails every call of a method.
func (f *Faults) Fail(method string) *Injection { return f.Inject(Fault{Method: method}) }

// FailNext fails one call.
func (f *Faults) FailNext(method string) *Injection { return f.Inject(Fault{Method: method, Times: 1}) }

// Block holds every call of a method before it acts.
func (f *Faults) Block(method string) *Injection { return f.Inject(Fault{Method: method, Block: true}) }

// Clear ends the fault, and lets the calls that it holds go on.
func (i *Injection) Clear() { i.faults.clear(func(other *Injection) bool { return other == i }) }

// ClearFaults ends them all.
func (f *Faults) ClearFaults() { f.clear(func(*Injection) bool { return true }) }

func (f *Faults) clear(chosen func(*Injection) bool) {
	f.mu.Lock()
	defer f.mu.Unlock()
	f.injected = slices.DeleteFunc(f.injected, func(i *Injection) bool {
		if chosen(i) {
			close(i.cleared)
		}
		return chosen(i)
	})
}

// Calls counts those that core has made of a method, failed ones included. "Hypervisor.Boot" gives the boots.
func (f *Faults) Calls(method string) int {
	checkMethod(method)
	f.mu.Lock()
	defer f.mu.Unlock()
	return f.calls[method]
}

// match counts a call, and returns the first injection that hits it.
func (f *Faults) match(method string, request any) *Injection {
	var instance string
	if named, ok := request.(interface{ GetId() string }); ok {
		instance = named.GetId()
	}
	f.mu.Lock()
	defer f.mu.Unlock()
	if f.calls == nil {
		f.calls = map[string]int{}
	}
	f.calls[method]++
	for _, i := range f.injected {
		fault := i.fault
		if fault.Method != method || cmp.Or(fault.Instance, instance) != instance || (fault.When != nil && !fault.When()) {
			continue
		}
		i.seen++
		if hit := i.seen - fault.Skip; hit > 0 && (fault.Times == 0 || hit <= fault.Times) {
			return i
		}
	}
	return nil
}

func (f *Faults) intercept(ctx context.Context, method string, request any, act func() error) error {
	if err := ctx.Err(); err != nil {
		return err
	}
	i := f.match(method, request)
	if i == nil {
		return act()
	}
	first, second := func() error { return i.strike(ctx) }, act
	if i.fault.After {
		first, second = second, first
	}
	if err := first(); err != nil {
		return err
	}
	return second()
}

func (i *Injection) strike(ctx context.Context) error {
	i.faults.mu.Lock()
	select {
	case <-i.Reached:
	default:
		close(i.Reached)
	}
	i.faults.mu.Unlock()
	var over <-chan time.Time
	if !i.fault.Block {
		over = time.After(i.fault.Delay)
	}
	select {
	case <-over:
	case <-i.cleared:
	case <-ctx.Done():
		return ctx.Err()
	}
	return i.fault.Err
}
