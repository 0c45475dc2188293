package oci

import (
	"testing"

	"github.com/stretchr/testify/assert"
)

// It only asks the check, and dials nothing.
func TestTenantsMayDialPublicAddressesOnly(t *testing.T) {
	for _, address := range []string{"127.0.0.1:443", "[::1]:443", "0.0.0.0:443", "10.0.0.1:443", "[::ffff:10.0.0.1]:443", "[fe80::1%lo]:443", "[fd00::1]:443"} {
		assert.ErrorIs(t, refusePrivate("tcp", address, nil), errPrivate, address)
	}
	for _, address := range []string{"203.0.113.1:443", "[2001:db8::1]:443"} {
		assert.NoError(t, refusePrivate("tcp", address, nil), address)
	}
}
