package e2e

import (
	"cmp"
	"fmt"
	"math/rand/v2"
	"os"
	"regexp"
	"strconv"
	"strings"
	"sync/atomic"
	"syscall"
	"testing"
	"time"

	"github.com/stretchr/testify/require"
	"golang.org/x/sync/errgroup"

	"github.com/forkd/forkd/bridge/api"
	"github.com/forkd/forkd/core/base/testenv"
)

func isSoak() bool { return os.Getenv("FORKD_TEST_SOAK") != "" }

// soakOr chooses between the size for `make soak` and one that is just enough for the test's assertions.
func soakOr[Size any](long, short Size) Size {
	if isSoak() {
		return long
	}
	return short
}

// TestSoakRunsTheLongForms has the tests that depend on isSoak, but for those that `make soak` names itself.
func TestSoakRunsTheLongForms(t *testing.T) {
	if !isSoak() {
		t.Skip("`make soak` runs it")
	}
	for name, test := range map[string]func(*testing.T){
		"kills at each step": TestDaemonIsKilledAtEachStep, "failed branches": TestBranchThatFailsAtEachStep,
		"images": TestImagesStoreTheirBaseOnce, "children": TestManyChildrenAllAnswer, "bench": TestBenchCommand,
		"files": TestLargeFilesGoEachWayInBoundedMemory, "output": TestLargeOutputPassesInBoundedMemory,
		"jails": TestManySpawnsAndKillsLeaveTheHostAsItWas, "links": TestSpawnsAndKillsLeaveTheHostAsItWas,
		"network": TestNetwork, "secrets": TestSecrets, "pip": TestPipInstallsFromAnIndex,
		"appends": TestSandboxesAppendToAVolumeWhileOthersFork, "tools": TestOrdinaryToolsWorkOnAVolume,
		"generations": TestGenerations, "pauses": TestPause, "rollbacks": TestRollback, "chains": TestLongChainsAreCompactedInTheBackground,
		"instants": TestMemoryAndDiskAreFromOneInstant, "streams": TestStreamsLoseAndRepeatNothingAcrossBranches,
		"Dockerfiles": TestDockerfilesGiveWhatDockerBuilds, "checkpoints": TestCheckpointsStoreALargeWriteOnce,
		"live data": TestLiveDataSurvivesWhatIsFreedAroundIt, "cluster": TestClusterOfTwo,
	} {
		t.Run(name, test)
	}
}

// keepAddress has the next daemons listen where this one does, so that clients find them.
func (d *daemon) keepAddress() {
	d.env = append(d.env, "FORKD_LISTEN="+strings.TrimPrefix(d.URL(), "http://"))
}

func (a *actor) randomMove(random *rand.Rand) move {
	const maxSandboxes, maxSnapshots = 2, 2
	pick := func(histories map[string]string) string {
		if len(histories) == 0 {
			return ""
		}
		return sortedNames(histories)[random.IntN(len(histories))]
	}
	for {
		name, tag := pick(a.sandboxes), pick(a.snapshots)
		mayStart, maySave := len(a.sandboxes) < maxSandboxes, len(a.snapshots) < maxSnapshots
		switch dice := random.IntN(100); {
		case name == "" || (dice < 5 && mayStart):
			return a.spawn(tag)
		case dice < 15 && mayStart:
			return a.fork(name)
		case dice < 15:
		case dice < 30 && maySave:
			return a.branch(name)
		case dice < 30:
			return a.delete(tag)
		case dice < 40 && tag != "":
			return a.rollback(name, tag)
		case dice < 50:
			return a.pause(name)
		case dice < 57:
			return a.kill(name)
		case dice == 57 && tag != "" && maySave:
			return a.compact(tag)
		default:
			return a.write(name)
		}
	}
}

// footprint is what a daemon holds, beside the file and the goroutine of each client's connection.
type footprint struct{ files, goroutines, heapMiB int }

func (d *daemon) footprint(t *testing.T) (f footprint) {
	_, metrics := d.request(t, d.token(), "GET /metrics", nil)
	read := func(text, after string) (value int) {
		_, rest, _ := strings.Cut(text, after)
		_, err := fmt.Sscan(rest, &value)
		require.NoError(t, err)
		return value
	}
	pid := d.process.Process.Pid
	established := regexp.MustCompile(fmt.Sprintf(`(?m)^ *\d+: \w+:%04X \S+ 01 `, read(d.URL(), "127.0.0.1:")))
	connections := len(established.FindAllString(procText(t, pid, "net/tcp"), -1))
	return footprint{
		files:      len(entries(t, fmt.Sprintf("/proc/%d/fd", pid))) - connections,
		goroutines: read(metrics, "\nforkd_goroutines ") - connections,
		heapMiB:    read(procText(t, pid, "status"), "RssAnon:") >> 10,
	}
}

// TestSoak kills during the first two thirds. The rest runs on one daemon, so that what that leaks shows.
func TestSoak(t *testing.T) {
	testenv.Slow(t)
	testenv.NotInLab(t)
	const clients, tenants = 16, 4
	total, err := strconv.Atoi(cmp.Or(os.Getenv("FORKD_TEST_SOAK"), "120"))
	require.NoError(t, err)
	seed, err := strconv.ParseUint(cmp.Or(os.Getenv("FORKD_TEST_SEED"), "1"), 10, 64)
	require.NoError(t, err)
	d := newTenantDaemon(t, "FORKD_COMPACT_DEPTH=8")
	d.keepAddress()
	stored, before := d.stored(t), d.footprint(t)
	var actors []*actor
	var randoms []*rand.Rand
	for i := range tenants {
		owner := d.newTenant(t, fmt.Sprint("tenant", i), api.Quota{})
		for j := range clients / tenants {
			actors, randoms = append(actors, newActor(owner.Client, fmt.Sprint("a", i, "x", j))), append(randoms, rand.New(rand.NewPCG(seed, uint64(len(actors)))))
		}
	}
	var moves, refused atomic.Int64
	play := func(until int, settle func(*actor, move) error) error {
		group, ctx := errgroup.WithContext(t.Context())
		for i, a := range actors {
			group.Go(func() (err error) {
				for err == nil && ctx.Err() == nil && moves.Add(1) <= int64(until) {
					err = settle(a, a.randomMove(randoms[i]))
				}
				return err
			})
		}
		defer moves.Store(int64(until))
		return group.Wait()
	}

	over := make(chan error)
	go func() {
		over <- play(total*2/3, func(a *actor, m move) error {
			refusal := m.try()
			if refusal != nil {
				refused.Add(1)
			}
			return a.settle(m, refusal)
		})
	}()
	kills, random := 0, rand.New(rand.NewPCG(seed, clients))
	for playing := true; playing; kills++ {
		for next := moves.Load() + 10 + random.Int64N(40); playing && moves.Load() < next; {
			select {
			case err := <-over:
				require.NoError(t, err)
				playing = false
			case <-time.After(time.Duration(random.IntN(200)) * time.Millisecond):
			}
		}
		plugins, victims := d.plugins(), 1+random.IntN(3)
		if victims&1 != 0 && len(plugins) > 0 {
			_ = syscall.Kill(plugins[random.IntN(len(plugins))], syscall.SIGKILL)
		}
		if victims&2 != 0 || !playing {
			d.signal(t, syscall.SIGKILL)
			require.NoError(t, d.serve())
		}
	}

	require.NoError(t, play(total, (*actor).must))
	var retiring errgroup.Group
	for _, a := range actors {
		retiring.Go(a.retire)
	}
	require.NoError(t, retiring.Wait())
	eventually(t, "all is removed", func() bool { return len(d.leftovers()) == 0 && len(d.stored(t)) == len(stored) })
	var after footprint
	defer func() {
		t.Logf("seed %d: %d moves, %d refused, %d kills; %+v, then %+v", seed, total, refused.Load(), kills, before, after)
	}()
	eventually(t, "the daemon holds what it began with", func() bool {
		const madeOnFirstUse = 4
		after = d.footprint(t)
		return after.files <= before.files+madeOnFirstUse && after.goroutines <= before.goroutines+madeOnFirstUse && after.heapMiB <= before.heapMiB+64
	})
	for i := range tenants {
		owner, err := d.Tenant(within(t), fmt.Sprint("tenant", i))
		require.NoError(t, err)
		require.Equal(t, api.Usage{}, owner.Usage)
	}
	d.signal(t, syscall.SIGTERM)
	d.ok(t, "doctor", "--verify")
}
