package errdefs

import (
	"context"
	"errors"
	"fmt"
	"io"
	"os"
	"syscall"
	"testing"

	"github.com/stretchr/testify/assert"
)

func TestAClassAddsNoTextAndHidesNoCause(t *testing.T) {
	err := NotFound.Errorf("sandbox %s: %w", "a", io.EOF)
	assert.EqualError(t, err, "sandbox a: EOF")
	assert.ErrorIs(t, err, NotFound)
	assert.ErrorIs(t, err, io.EOF)
	assert.NotErrorIs(t, err, Invalid)
}

func TestClassOf(t *testing.T) {
	for name, c := range map[string]struct {
		err  error
		want Class
	}{
		"bare":               {Conflict, Conflict},
		"wrapped":            {fmt.Errorf("while: %w", TooLarge.Errorf("big")), TooLarge},
		"the outermost":      {Invalid.Errorf("bad: %w", NotFound.Errorf("gone")), Invalid},
		"the first joined":   {errors.Join(io.EOF, Conflict.Errorf("a"), Invalid.Errorf("b")), Conflict},
		"stated over errno":  {Invalid.Errorf("bad: %w", syscall.ENOSPC), Invalid},
		"a full disk":        {&os.PathError{Op: "write", Err: syscall.ENOSPC}, DiskFull},
		"a used-up quota":    {syscall.EDQUOT, DiskFull},
		"cancelled":          {fmt.Errorf("while: %w", context.Canceled), Unavailable},
		"past the deadline":  {context.DeadlineExceeded, Unavailable},
		"with no known kind": {syscall.EIO, Internal},
	} {
		assert.Equal(t, c.want, ClassOf(c.err), name)
	}
}
