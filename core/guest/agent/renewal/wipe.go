package renewal

import (
	"errors"
	"slices"
)

// wipePages zeroes the flag by which BoringSSL and AWS-LC notice a fork: the start of a lone page with MADV_WIPEONFORK.
// Other memory with that advice holds data that the process's threads may be using, and is left alone.
func (p *process) wipePages() (err error) {
	for start, wiped := range p.lonePages {
		if !wiped {
			continue
		}
		page := make([]address, pageSize/wordSize)
		if read(p, start, page) && slices.Max(page[1:]) == 0 {
			err = errors.Join(err, write(p, start, address(0)))
		}
	}
	return err
}

// findWipedPages reads smaps, which alone has the advice, only when there is a new lone page.
func (p *process) findWipedPages() error {
	if p.lonePagesAt == p.totalPages || !slices.ContainsFunc(p.modules, func(m *module) bool { return m.mayWipeOnFork }) {
		return nil
	}
	lone := func(file string) ([]mapping, error) {
		all, err := p.mappings(file)
		return slices.DeleteFunc(all, func(m mapping) bool { return m.inode != 0 || m.end-m.start != pageSize || m.permissions != "rw-p" }), err
	}
	pages, err := lone("maps")
	hasNew := slices.ContainsFunc(pages, func(m mapping) bool { _, known := p.lonePages[m.start]; return !known })
	if hasNew {
		pages, err = lone("smaps")
	}
	if err != nil {
		return err
	}
	found := map[address]bool{}
	for _, m := range pages {
		if found[m.start] = p.lonePages[m.start]; hasNew {
			// The kernel renews its own droppable pages, which hold the state of getrandom.
			found[m.start] = slices.Contains(m.flags, "wf") && !slices.Contains(m.flags, "dp")
		}
	}
	p.lonePages, p.lonePagesAt = found, p.totalPages
	return nil
}
