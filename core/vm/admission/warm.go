package admission

// AdmitWarm reserves capacity for a VM that nobody has asked for yet. It counts against the host and no quota, and is to
// be given up as soon as the Controller IsOverdrawn. It returns nil if the next caller would not fit, or a caller is waiting.
func (c *Controller) AdmitWarm() *Reservation {
	c.mu.Lock()
	defer c.mu.Unlock()
	// Two reserves for this one, since what it will occupy is not known yet.
	if reserve := c.options.Memory.ChildReserve; reserve > 0 && (c.next() != nil || c.leftByWarm() < int64(3+c.starting)*reserve) {
		return nil
	}
	c.warm++
	return &Reservation{controller: c, warm: true, holders: 1}
}

// IsOverdrawn reports whether callers have been given capacity that warm VMs are using.
func (c *Controller) IsOverdrawn() bool {
	c.mu.Lock()
	defer c.mu.Unlock()
	return c.warm > 0 && c.options.Memory.ChildReserve > 0 && c.leftByWarm() < 0
}

func (c *Controller) warmCost() int64 {
	return c.warmBytes + int64(c.warm)*c.options.Memory.ChildReserve
}

func (c *Controller) leftByWarm() int64 {
	return c.freeBytes() - int64(len(c.reservations))*c.options.Memory.ChildReserve - c.warmCost()
}
