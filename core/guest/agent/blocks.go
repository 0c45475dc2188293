package agent

import (
	"sync"

	"github.com/forkd/forkd/core/guest/wire"
)

const (
	// A job's first block is small, since most jobs write little. Its later ones grow to blockSize, and those are used again.
	firstBlockSize, blockSize = 1 << 10, wire.MaxData
	// maxSpareBlocks is what one stream has under way.
	maxSpareBlocks = 6
)

// blocks spares a stream its garbage.
var blocks blockPool

// blockPool knows when no reply can still point into a block that was given back.
type blockPool struct {
	mu sync.Mutex
	// replies counts those that were made of blocks, and are not sent yet.
	replies int
	// A block is given back to cooling, and moves to free when replies is 0.
	cooling, free [][]byte
}

// get returns an empty block for a job that has written so much.
func (p *blockPool) get(written uint64) []byte {
	if written < blockSize/4 {
		return make([]byte, 0, max(firstBlockSize, 2*written))
	}
	p.mu.Lock()
	defer p.mu.Unlock()
	last := len(p.free) - 1
	if last < 0 {
		return make([]byte, 0, blockSize)
	}
	block := p.free[last]
	p.free = p.free[:last]
	return block[:0]
}

func (p *blockPool) put(block []byte) {
	p.mu.Lock()
	defer p.mu.Unlock()
	if cap(block) == blockSize && len(p.cooling)+len(p.free) < maxSpareBlocks {
		p.cooling = append(p.cooling, block)
		p.settle()
	}
}

// count is called with 1 when a reply's output is made, and with -1 when that is sent or dropped.
func (p *blockPool) count(output *wire.Output, change int) {
	if len(output.GetChunks()) > 0 {
		p.mu.Lock()
		defer p.mu.Unlock()
		p.replies += change
		p.settle()
	}
}

func (p *blockPool) settle() {
	if p.replies == 0 {
		p.free, p.cooling = append(p.free, p.cooling...), p.cooling[:0]
	}
}
