package guesttest

import (
	"cmp"
	"fmt"
	"math/rand/v2"
	"slices"
	"strconv"

	"github.com/forkd/forkd/core/guest/wire"
)

const notAttended = "this sandbox may not fork itself: start it with self_fork_limit"

// desk is what programs in the guest have asked of the host.
type desk struct {
	Queue    []*wire.OutboxItem
	Attended bool
	Asks     []ask
	Answers  []*wire.Answer
	// Children have not been waited for.
	Children []string
	// Born is the pid of the job that made this guest a child, until the guest has given its result.
	Born int32
}

// ask has one of Fork, Wait and Exit.
type ask struct {
	ID   uint64
	Fork uint32
	Wait *wire.Wait
	Exit *wire.ChildResult
}

func (d *desk) outbox(request *wire.Outbox) *wire.Queued {
	d.Queue = slices.DeleteFunc(d.Queue, func(item *wire.OutboxItem) bool { return slices.Contains(request.GetTaken(), item.GetKey()) })
	return &wire.Queued{Items: d.Queue[min(int(request.GetSkip()), len(d.Queue)):]}
}

// enqueue is "outbox JSON" for a message, or "outbox METHOD URL [BODY]" for a request. It prints the item's key.
func enqueue(c *Call) int {
	item := &wire.OutboxItem{Method: c.Arg(0), Url: c.Arg(1), Body: []byte(c.Arg(2))}
	if len(c.Args) == 1 {
		item = &wire.OutboxItem{Body: []byte(c.Arg(0))}
	}
	item.Key = fmt.Sprintf("%016x%016x", rand.Uint64(), rand.Uint64())
	if err := item.Check(); err != nil {
		return c.Fail(err)
	}
	c.guest.kernel.Desk.Queue = append(c.guest.kernel.Desk.Queue, item)
	return c.Println(item.GetKey())
}

func (d *desk) post(question ask) uint64 {
	question.ID = rand.Uint64() | 1
	d.Asks = append(d.Asks, question)
	d.setAttended(d.Attended)
	return question.ID
}

func (d *desk) settle(answer *wire.Answer) {
	if at := slices.IndexFunc(d.Asks, func(a ask) bool { return a.ID == answer.GetAsk() }); at >= 0 {
		d.Asks, d.Answers = slices.Delete(d.Asks, at, at+1), append(d.Answers, answer)
	}
}

func (d *desk) setAttended(attended bool) {
	for d.Attended = attended; !attended && len(d.Asks) > 0; {
		d.settle(&wire.Answer{Ask: d.Asks[0].ID, Error: notAttended})
	}
}

func (s *session) attend(request *wire.Attend) *wire.Asks {
	d, asks := &s.kernel.Desk, &wire.Asks{}
	for _, answer := range request.GetAnswers() {
		d.settle(answer)
	}
	if !request.GetWait() {
		return asks
	}
	d.Attended = true
	s.await(func() bool {
		return !slices.EqualFunc(d.Asks, request.GetKnown(), func(a ask, id uint64) bool { return a.ID == id })
	})
	for _, each := range d.Asks {
		question := &wire.Ask{Id: each.ID, Kind: &wire.Ask_Fork{Fork: each.Fork}}
		if each.Wait != nil {
			question.Kind = &wire.Ask_Wait{Wait: each.Wait}
		} else if each.Exit != nil {
			question.Kind = &wire.Ask_Exit{Exit: each.Exit}
		}
		asks.Asks = append(asks.Asks, question)
	}
	return asks
}

// ask posts a question the first time, and calls then with an answer that is no error.
func (c *Call) ask(question ask, then func(*desk, *wire.Answer)) int {
	d, p := &c.guest.kernel.Desk, &c.job.Program
	if !p.Resumed {
		p.Ask = d.post(question)
	}
	at := slices.IndexFunc(d.Answers, func(answer *wire.Answer) bool { return answer.GetAsk() == p.Ask })
	if at < 0 {
		return Blocked
	}
	answer := d.Answers[at]
	if d.Answers = slices.Delete(d.Answers, at, at+1); answer.GetError() != "" {
		return c.Fail(answer.GetError())
	}
	then(d, answer)
	return 0
}

// fork N sets $INDEX, which is 0 in the parent.
func fork(c *Call) int {
	count, _ := strconv.Atoi(c.Arg(0))
	return c.ask(ask{Fork: uint32(count)}, func(d *desk, answer *wire.Answer) {
		c.job.Program.Env["INDEX"] = strconv.Itoa(int(answer.GetIndex()))
		if d.Children = append(d.Children, answer.GetChildren()...); answer.GetIndex() > 0 {
			d.Children, d.Born = nil, c.job.Pid
		}
	})
}

// join [SECONDS] waits for the children, and prints a line for each: its error, or else its value.
func join(c *Call) int {
	timeout, _ := seconds(c.Arg(0))
	question := &wire.Wait{Children: c.guest.kernel.Desk.Children, TimeoutMillis: timeout.Milliseconds()}
	return c.ask(ask{Wait: question}, func(d *desk, answer *wire.Answer) {
		d.Children = nil
		for _, child := range answer.GetResults() {
			c.Println(cmp.Or(child.GetError(), string(child.GetValue())))
		}
	})
}

// result JSON gives a child's value, and never returns.
func result(c *Call) int {
	if d := &c.guest.kernel.Desk; d.Born != 0 {
		d.conclude(&wire.ChildResult{Value: []byte(c.Arg(0))})
	} else if !c.job.Program.Resumed {
		return c.Fail("this guest is no child of a fork from inside")
	}
	return Blocked
}

func (d *desk) conclude(result *wire.ChildResult) {
	d.Born = 0
	d.post(ask{Exit: result})
}

// noteEnd gives a child that ends its work without a result one all the same.
func (d *desk) noteEnd(j *job) {
	switch {
	case d.Born == 0 || d.Born != j.Pid:
	case j.Exit.GetCode() == 0:
		d.conclude(&wire.ChildResult{})
	default:
		d.conclude(&wire.ChildResult{Error: fmt.Sprintf("its command or code failed with status %d", j.Exit.GetCode())})
	}
}
