package inside

import (
	"cmp"
	"encoding/binary"
	"encoding/json"
	"errors"
	"fmt"
	"math"
	"slices"

	"github.com/forkd/forkd/core/guest/wire"
)

const (
	offText        = "this sandbox may not fork itself: start it with self_fork_limit"
	maxTimeoutSecs = 1e9
	maxErrorBytes  = 4 << 10
)

// family is the guest's place among its forks. The Desk's lock guards it.
type family struct {
	served bool
	asks   []*ask
	// polls counts the host's waits, of which only the last has a listener.
	polls int
	// children have not been waited for.
	children []child
	// birth is the ask that made this guest a child, until it has given its result.
	birth uint64
}

type child struct {
	Index int             `json:"index"`
	ID    string          `json:"id"`
	Value json.RawMessage `json:"value"`
	Error *string         `json:"error"`
}

type ask struct {
	*wire.Ask
	answered chan *wire.Answer
}

// post needs the lock.
func (d *Desk) post(question *wire.Ask) (*ask, error) {
	if !d.served {
		return nil, errors.New(offText)
	} else if len(d.asks) >= wire.MaxAsks-1 && question.GetExit() == nil {
		return nil, fmt.Errorf("%d forks and waits are under way, which is the limit", len(d.asks))
	}
	question.Id = binary.LittleEndian.Uint64(randomBytes(8)) | 1
	posted := &ask{question, make(chan *wire.Answer, 1)}
	d.asks = append(d.asks, posted)
	d.changed.Broadcast()
	return posted, nil
}

// settle needs the lock.
func (d *Desk) settle(answer *wire.Answer) {
	if at := slices.IndexFunc(d.asks, func(a *ask) bool { return a.GetId() == answer.GetAsk() }); at >= 0 {
		d.asks[at].answered <- answer
		d.asks = slices.Delete(d.asks, at, at+1)
		d.changed.Broadcast()
	}
}

// SetServed says whether the host will come for the asks. If not, those in a snapshot are refused.
func (d *Desk) SetServed(served bool) {
	d.mu.Lock()
	defer d.mu.Unlock()
	for d.served = served; !served && len(d.asks) > 0; {
		d.settle(&wire.Answer{Ask: d.asks[0].GetId(), Error: offText})
	}
}

// ServeAsks answers the host's request Attend.
func (d *Desk) ServeAsks(request *wire.Attend) *wire.Asks {
	d.mu.Lock()
	defer d.mu.Unlock()
	for _, answer := range request.GetAnswers() {
		d.settle(answer)
	}
	asks := &wire.Asks{}
	if !request.GetWait() {
		return asks
	}
	d.served, d.polls = true, d.polls+1
	d.changed.Broadcast()
	for poll := d.polls; poll == d.polls; d.changed.Wait() {
		if !slices.EqualFunc(d.asks, request.GetKnown(), func(a *ask, id uint64) bool { return a.GetId() == id }) {
			break
		}
	}
	for _, each := range d.asks {
		asks.Asks = append(asks.Asks, each.Ask)
	}
	return asks
}

// fork returns in the parent and in each child. A child that ends its work without a result has one all the same.
func (d *Desk) fork(count int, awaitEnd func() *wire.Exit) (index int, err error) {
	var posted *ask
	d.mu.Lock()
	if count < 1 || count > wire.MaxChildren-len(d.children) {
		err = fmt.Errorf("n is %d, and must be at least 1, with at most %d children that have not been waited for", count, wire.MaxChildren)
	} else {
		posted, err = d.post(&wire.Ask{Kind: &wire.Ask_Fork{Fork: uint32(count)}})
	}
	if d.mu.Unlock(); err != nil {
		return 0, err
	}
	answer := <-posted.answered
	if answer.GetError() != "" {
		return 0, errors.New(answer.GetError())
	}
	d.mu.Lock()
	defer d.mu.Unlock()
	for i, id := range answer.GetChildren() {
		d.children = append(d.children, child{Index: i + 1, ID: id})
	}
	if answer.GetIndex() > 0 {
		if d.children, d.birth = nil, posted.GetId(); awaitEnd != nil {
			go func() { d.conclude(posted.GetId(), resultOf(awaitEnd())) }()
		}
	}
	return int(answer.GetIndex()), nil
}

func resultOf(exit *wire.Exit) *wire.ChildResult {
	switch {
	case exit.GetTimedOut():
		return &wire.ChildResult{Error: "its command or code timed out"}
	case exit.GetCode() != 0:
		return &wire.ChildResult{Error: cmp.Or(exit.GetFailure(), fmt.Sprintf("its command or code failed with status %d", exit.GetCode()))}
	}
	return &wire.ChildResult{}
}

// conclude gives the result for one birth, and reports false if this guest has given it, or has been born again since.
func (d *Desk) conclude(birth uint64, result *wire.ChildResult) bool {
	d.mu.Lock()
	defer d.mu.Unlock()
	if d.birth == 0 || (birth != 0 && birth != d.birth) {
		return false
	}
	d.birth = 0
	_, err := d.post(&wire.Ask{Kind: &wire.Ask_Exit{Exit: result}})
	return err == nil
}

func (d *Desk) exit(result *wire.ChildResult) error {
	if len(result.GetValue()) > wire.MaxItemBytes || len(result.GetError()) > maxErrorBytes {
		return fmt.Errorf("a result may have %d bytes of JSON, and an error %d", wire.MaxItemBytes, maxErrorBytes)
	} else if !d.conclude(0, result) {
		return errors.New("exit is for a child of a fork from inside, once")
	}
	return nil
}

// wait gives up if its caller does, and the children can then be waited for again.
func (d *Desk) wait(timeoutSecs float64, gone <-chan struct{}) ([]child, error) {
	if timeoutSecs < 0 {
		return nil, errors.New("the timeout is seconds, or 0 for no limit")
	}
	question := &wire.Wait{TimeoutMillis: int64(math.Ceil(min(timeoutSecs, maxTimeoutSecs) * 1000))}
	d.mu.Lock()
	defer d.mu.Unlock()
	awaited := append([]child{}, d.children...)
	for _, each := range awaited {
		question.Children = append(question.Children, each.ID)
	}
	if len(awaited) == 0 {
		return awaited, nil
	}
	posted, err := d.post(&wire.Ask{Kind: &wire.Ask_Wait{Wait: question}})
	if err != nil {
		return nil, err
	}
	answer := &wire.Answer{Ask: posted.GetId(), Error: "the caller is gone"}
	d.mu.Unlock()
	select {
	case answer = <-posted.answered:
	case <-gone:
	}
	d.mu.Lock()
	if d.settle(answer); answer.GetError() != "" {
		return nil, errors.New(answer.GetError())
	}
	d.children = slices.DeleteFunc(d.children, func(each child) bool { return slices.Contains(question.GetChildren(), each.ID) })
	for i, result := range answer.GetResults() {
		if awaited[i].Value = result.GetValue(); result.GetError() != "" {
			awaited[i].Error = &result.Error
		}
	}
	return awaited, nil
}
