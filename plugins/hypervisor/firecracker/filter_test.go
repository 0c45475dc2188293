package firecracker

import (
	"encoding/binary"
	"slices"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"golang.org/x/sys/unix"
)

func TestOnlyAFilterThatTrapsCounts(t *testing.T) {
	encode := func(instructions ...unix.SockFilter) []byte {
		encoded, err := binary.Append(nil, binary.LittleEndian, instructions)
		require.NoError(t, err)
		return encoded
	}
	answer := func(action uint32) []byte { return encode(unix.SockFilter{Code: unix.BPF_RET, K: action}) }
	start := slices.Concat(filterStart, encode(unix.SockFilter{Code: unix.BPF_JMP | unix.BPF_JEQ, Jf: 1, K: unix.AUDIT_ARCH_X86_64}))
	allowing := slices.Concat(start, answer(unix.SECCOMP_RET_ALLOW), answer(unix.SECCOMP_RET_KILL_THREAD))
	trap, other := answer(unix.SECCOMP_RET_TRAP), []byte("other data")

	assert.True(t, holdsTrappingFilter(slices.Concat(other, allowing, other, start, answer(unix.SECCOMP_RET_ALLOW), trap)))
	assert.False(t, holdsTrappingFilter(slices.Concat(other, allowing, allowing)))
	assert.False(t, holdsTrappingFilter(slices.Concat(allowing, other[:8], trap)), "the trap is past the filter's end")
	assert.False(t, holdsTrappingFilter(slices.Concat(filterStart, trap)), "no filter begins so")
	assert.False(t, holdsTrappingFilter(nil))
}
