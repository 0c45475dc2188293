package e2e

import (
	"fmt"
	"strconv"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/forkd/forkd/bridge/api"
)

func BenchmarkVolumeAgainstDisk(b *testing.B) {
	guest := shared.mounting(b, 1, shared.newVolume(b))[0]
	guest.sh(b, `mkdir /srv/app /srv/disk; cd /srv/app; for i in $(seq 200); do seq $i 999 >file-$i; done; tar cf /srv/app.tar .
git init -q; git add .; git -c user.name=a -c user.email=a@b commit -qm one; git gc -q`)
	const large = "dd if=/dev/zero of=large bs=1M count=32 conv=fsync status=none"
	for _, load := range []struct{ name, prepare, work string }{
		{"write-32MiB", "", large},
		{"read-32MiB", large + "; dd if=large iflag=nocache count=0 status=none", "dd if=large of=/dev/null bs=1M status=none"},
		{"append-1000", "", "for i in {1..1000}; do echo record; done >>log"},
		{"untar-200", "", "tar xf /srv/app.tar"},
		{"git-clone-200", "", "git clone -q /srv/app clone"},
	} {
		b.Run(load.name, func(b *testing.B) {
			in := func(dir string) func() float64 {
				return func() float64 {
					micros, err := strconv.ParseFloat(guest.sh(b, fmt.Sprintf(
						"cd $(mktemp -dp %s)\n%s\nbegan=${EPOCHREALTIME/.}\n%s\necho $((${EPOCHREALTIME/.} - began))", dir, load.prepare, load.work)), 64)
					require.NoError(b, err)
					return micros / 1000
				}
			}
			compare(b, [2]string{"disk", "volume"}, in("/srv/disk"), in("/data"))
		})
	}
}

func BenchmarkVolumeAtSpawn(b *testing.B) {
	mount := shared.newVolume(b)
	compare(b, [2]string{"without", "with"},
		toFirstResult(b, func() box { return shared.one(b) }), toFirstResult(b, func() box { return shared.mounting(b, 1, mount)[0] }))
}

func BenchmarkVolumeAtExec(b *testing.B) {
	run := func(guest box) func() float64 {
		return func() float64 { return guest.execWith(b, api.ExecRequest{Args: []string{"true"}}).DurationMS }
	}
	mount := shared.newVolume(b)
	compare(b, [2]string{"without", "with"}, run(shared.one(b)), run(shared.mounting(b, 1, mount)[0]))
}
