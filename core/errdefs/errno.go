package errdefs

import "errors"

// Errno is Linux's name for why an operation on a guest's or a volume's file failed, such as "EACCES".
// It is a name since other systems number them differently.
type Errno string

// Mark returns err, with the same text and class, as a failure of this kind.
func (e Errno) Mark(err error) error { return marked{err, e} }

type marked struct {
	error
	errno Errno
}

func (m marked) Unwrap() error { return m.error }

// ErrnoOf returns the outermost mark in err's chain, or "".
func ErrnoOf(err error) Errno {
	found, _ := errors.AsType[marked](err)
	return found.errno
}
