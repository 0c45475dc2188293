package uffd

import (
	"bytes"
	"context"
	"errors"
	"fmt"
	"os"
	"sync"
	"time"

	"golang.org/x/sys/unix"
)

// Sizes in pages.
const (
	// A copied page is private to the child, so read-ahead starts small and grows only while faults follow each other.
	minReadAhead, maxReadAhead = 4, 64
	// Zeros cost only their page table, and this many fill one.
	zeroAhead = 512
)

// removalPause lets the thread that removes pages finish. No event says when it has.
const removalPause = 100 * time.Microsecond

var (
	buffers  = sync.Pool{New: func() any { return new([maxReadAhead * pageSize]byte) }}
	zeroPage [pageSize]byte
)

// pager fills one VMM's memory. It belongs to one goroutine.
type pager struct {
	fd         *faultFD
	regions    regions
	view       *view
	lazyLayers *lazyLayers
	// present pages need no read-ahead. removed pages were given up by the guest, and are zeros from then on.
	present, removed pageSet
	// faults and preload are the pages still to fill, of which faults come first.
	faults    []int64
	preload   []int64
	lastRead  span
	recording *recording
}

func newPager(held context.Context, fd *faultFD, regions regions, view *view, sets *workingSets) *pager {
	p := &pager{fd: fd, regions: regions, view: view, lazyLayers: newLazyLayers(held, view), present: newPageSet(view.pageCount()), removed: newPageSet(view.pageCount())}
	if p.preload, p.recording = sets.begin(view); p.recording.active() {
		fd.setDeadline(time.Now().Add(sets.recordFor))
	}
	return p
}

// run returns only with an error.
func (p *pager) run() error {
	for {
		err := p.takeEvents()
		if err == nil {
			err = p.serveFaults()
		}
		if err == nil {
			err = p.preloadSome()
		}
		switch {
		case errors.Is(err, unix.EAGAIN):
			time.Sleep(removalPause)
		case errors.Is(err, os.ErrDeadlineExceeded):
			p.fd.setDeadline(time.Time{})
			p.recording.finish()
		case err != nil:
			return err
		}
	}
}

// takeEvents applies removals at once, and so before the faults that were read with them.
func (p *pager) takeEvents() error {
	events, err := p.fd.read(len(p.faults) == 0 && len(p.preload) == 0)
	for _, event := range events {
		switch event.kind {
		case eventFault:
			page, err := p.regions.pageAt(event.faultAddress())
			if err != nil {
				return err
			}
			p.faults = append(p.faults, page)
		case eventRemove:
			for _, region := range p.regions {
				pages := region.pagesAt(event.removedRange())
				p.removed.add(pages)
				p.present.remove(pages)
			}
		default:
			return fmt.Errorf("the VMM asked for userfaultfd events of kind %#x, which are not served", event.kind)
		}
	}
	return err
}

func (p *pager) serveFaults() error {
	for ; len(p.faults) > 0; p.faults = p.faults[1:] {
		page := p.faults[0]
		// The kernel knows best: it drops removed pages only after it has reported them.
		p.present.remove(span{page, page + 1})
		if err := p.fillAround(page, p.readAhead(page)); err != nil {
			return err
		}
		if err := p.fd.wake(p.regions.holding(page).addressOf(page)); err != nil {
			return err
		}
		p.recording.add(page)
	}
	return nil
}

func (p *pager) readAhead(page int64) span {
	switch {
	case p.recording.active(): // it would hide which pages the guest needs
		return span{page, page + 1}
	case page == p.lastRead.end && !p.lastRead.empty():
		p.lastRead = span{page, page + min(2*(p.lastRead.end-p.lastRead.first), maxReadAhead)}
	default:
		p.lastRead = block(page, minReadAhead)
	}
	return p.lastRead
}

// preloadSome does little enough that a fault does not wait long.
func (p *pager) preloadSome() error {
	for budget := maxReadAhead; budget > 0 && len(p.preload) > 0; {
		first, count := p.preload[0], 1
		limit := min(budget, len(p.preload), int(p.regions.holding(first).pages().end-first))
		for count < limit && p.preload[count] == first+int64(count) {
			count++
		}
		if err := p.fillAround(first, span{first, first + int64(count)}); err != nil {
			return err
		}
		p.preload, budget = p.preload[count:], budget-count
	}
	return nil
}

// fillAround fills the wanted pages, and the zeros around page if it lies in a hole.
func (p *pager) fillAround(page int64, wanted span) error {
	region := p.regions.holding(page)
	zeros := p.view.holeAround(page).within(block(page, zeroAhead))
	if err := p.fillAbsent(region, zeros, func(pages span) error { return p.place(region, pages, nil) }); err != nil {
		return err
	}
	return p.fillAbsent(region, wanted, func(pages span) error { return p.copyIn(region, pages) })
}

func (p *pager) fillAbsent(region region, pages span, fill func(span) error) error {
	for run, present := range pages.within(region.pages()).runs(p.present.has) {
		if !present {
			if err := fill(run); err != nil {
				return err
			}
		}
	}
	return nil
}

func (p *pager) copyIn(region region, pages span) error {
	if err := p.lazyLayers.await(pages); err != nil {
		return err
	}
	buffer := buffers.Get().(*[maxReadAhead * pageSize]byte)
	defer buffers.Put(buffer)
	if _, err := p.view.reader.ReadAt(buffer[:pages.bytes()], pages.first*pageSize); err != nil {
		return fmt.Errorf("reading the snapshot's memory at byte %d: %w", pages.first*pageSize, err)
	}
	from := func(page int64) []byte { return buffer[(page-pages.first)*pageSize:] }
	hasData := func(page int64) bool { return !p.removed.has(page) && !bytes.HasPrefix(from(page), zeroPage[:]) }
	for run, isData := range pages.runs(hasData) {
		var data []byte
		if isData {
			data = from(run.first)
		}
		if err := p.place(region, run, data); err != nil {
			return err
		}
	}
	return nil
}

// place puts data, or zeros if it is nil, into those of the pages that the VMM
// lacks. It fails with EAGAIN while a removal is under way.
func (p *pager) place(region region, pages span, data []byte) error {
	for most := pages.bytes(); !pages.empty(); {
		length := min(pages.bytes(), most)
		done, err := p.fd.place(region.addressOf(pages.first), length, data)
		switch {
		case done > 0: // all or a part; the next call says what stopped it
		case errors.Is(err, unix.ENOENT) && length > pageSize: // one call cannot cross from one mapping to the next
			most = pageSize
		case errors.Is(err, unix.EEXIST), errors.Is(err, unix.ENOENT): // it is there already, or has been unmapped
			done = pageSize
		default:
			return err
		}
		p.present.add(span{pages.first, pages.first + done/pageSize})
		pages.first += done / pageSize
		if data != nil {
			data = data[done:]
		}
	}
	return nil
}
