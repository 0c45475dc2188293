package conformance

import (
	"context"
	"errors"
	"fmt"
	"hash/crc32"
	"io"
	"os"
	"path/filepath"
	"syscall"
	"testing"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/forkd/forkd/core/base/host"
	"github.com/forkd/forkd/core/errdefs"
	"github.com/forkd/forkd/core/guest"
	"github.com/forkd/forkd/core/guest/wire"
	"github.com/forkd/forkd/core/image"
	"github.com/forkd/forkd/core/layer"
	"github.com/forkd/forkd/core/plugin"
	"github.com/forkd/forkd/core/plugin/hypervisor"
	"github.com/forkd/forkd/core/plugin/memory"
	"github.com/forkd/forkd/core/plugin/network"
)

// Guest says where the suite finds a real guest to run.
type Guest struct {
	// Assets is a data directory that `forkd setup` has prepared.
	Assets string
	// Agent is the path of forkd-agent.
	Agent string
}

const (
	guestMiB     = 256
	guestTimeout = 5 * time.Minute
	jailGID      = 1900000000
)

type hypervisorSuite struct {
	root   *testing.T
	client hypervisor.HypervisorClient
	dir    string
	image  string
	// lastUID counts the jails, and is nil for a backend that makes none.
	lastUID *uint32
}

// vm is a guest under test, which keeps a note in its memory.
type vm struct {
	*hypervisor.VM
	guest *guest.Client
}

// Hypervisor tests a hypervisor backend on real guests.
func Hypervisor(t *testing.T, spec plugin.Spec, g Guest) {
	client, crash := start(t, hypervisor.Kind, spec)
	ctx := t.Context()
	info := got(client.Probe(ctx, &hypervisor.ProbeRequest{})).ok(t)
	require.NotZero(t, info.GetIsolation())
	require.NotEmpty(t, info.GetStateFormat())
	t.Log(info)

	images := got(image.Open(g.Assets)).ok(t)
	kernel := got(images.Kernel()).ok(t)
	s := hypervisorSuite{root: t, client: client, dir: spec.DataDir, image: images.Path(got(images.PythonImage()).ok(t).Root)}
	if info.GetConfines() && host.HasIDs(jailGID, 100) {
		s.lastUID = new(uint32(jailGID))
	}
	require.NoError(t, image.FormatDisk(ctx, s.path("blank", "disk"), 64))
	boot := &hypervisor.BootRequest{
		Id: "parent", Machine: s.launch(t, "parent", "blank"), KernelArgs: []string{"console=ttyS0", "quiet", "panic=-1"},
		Kernel: images.Path(kernel.ELF), Initramfs: images.Path(got(images.Initramfs(ctx, kernel, g.Agent, image.GuestModules)).ok(t)),
	}
	parent := s.connect(t, got(client.Boot(ctx, boot)).ok(t))
	require.Equal(t, parent.GetPid(), got(client.Boot(ctx, boot)).ok(t).GetPid(), "a repeated boot")
	parent.note(t, "base")
	if s.lastUID != nil {
		require.Equal(t, *s.lastUID, host.ProcessUser(int(parent.GetPid())), "a backend that confines")
	}

	t.Run("a capture needs a pause, and a guest survives a pause without one", func(t *testing.T) {
		got(client.Capture(ctx, &hypervisor.CaptureRequest{Id: "parent", State: s.path("no", "state"), Memory: s.path("no", "memory")})).fails(t, errdefs.Conflict)
		s.paused(t, parent, func() {})
		require.Equal(t, "base", parent.note(t, ""))
	})
	base := s.capture(t, parent, "base", false)
	before := checksum(t, base.Path(layer.Memory))
	parent.note(t, "-parent")
	child := s.load(t, "child", layer.Chain{base})

	t.Run("a child starts from the capture, and the two go their own ways", func(t *testing.T) {
		require.Equal(t, "base-child", child.note(t, "-child"))
		require.Equal(t, "base-parent", parent.note(t, ""))
	})
	t.Run("a child's capture holds its changes, or if full all of it", func(t *testing.T) {
		diff := s.capture(t, child, "diff", false)
		require.Less(t, layer.Total(diff.Parts[layer.Memory].Extents), layer.Total(base.Parts[layer.Memory].Extents)/2)
		require.Equal(t, "base-child-later", child.note(t, "-later"))
		require.Equal(t, "base-child", s.load(t, "from-diff", layer.Chain{base, diff}).note(t, ""))
		require.Equal(t, "base-child-later", s.load(t, "from-full", layer.Chain{s.capture(t, child, "full", true)}).note(t, ""))
	})
	t.Run("a prepared load may come, be another, or outlast the plugin", func(t *testing.T) {
		if !info.GetPreparesLoads() {
			t.Skip("the backend has no PrepareLoad")
		}
		s.load(t, "sibling", layer.Chain{base})
		for _, c := range []struct {
			id, prepared string
			meanwhile    func()
		}{{"as-prepared", "base", func() {}}, {"another", "full", func() {}}, {"outlasting", "base", crash}} {
			machine := s.launch(t, c.id, "base")
			from := func(name string) *hypervisor.LoadRequest {
				source := &memory.Source{Kind: memory.SourceKind_SOURCE_KIND_FILE, Path: s.path(name, string(layer.Memory))}
				return &hypervisor.LoadRequest{Id: c.id, Machine: machine, State: s.path(name, "state"), Source: source}
			}
			for range 2 {
				got(client.PrepareLoad(ctx, from(c.prepared))).ok(t)
			}
			require.False(t, s.listed(t)[c.id].GetRunning())
			c.meanwhile()
			require.Equal(t, "base", s.connect(t, got(client.Load(ctx, from("base"))).ok(t)).note(t, ""), c.id)
		}
	})
	t.Run("patches are in place before the guest runs, also if the plugin has ended since the launch", func(t *testing.T) {
		source := &memory.Source{Kind: memory.SourceKind_SOURCE_KIND_FILE, Path: base.Path(layer.Memory)}
		top, want := "base", "base"
		if got(client.Probe(ctx, &hypervisor.ProbeRequest{})).ok(t).GetPatches() {
			other := s.load(t, "other", layer.Chain{base})
			top, want = "patches", other.note(t, "-other")
			source.Patches = memory.EncodePieces(layer.Chain{s.capture(t, other, top, false)}.Pieces(layer.Memory))
		}
		request := &hypervisor.LoadRequest{Id: "patched", Machine: s.launch(t, "patched", top), State: s.path(top, "state"), Source: source}
		crash()
		require.Equal(t, want, s.connect(t, got(client.Load(ctx, request)).ok(t)).note(t, ""))
	})
	t.Run("a capture that goes with its pause is of that instant", func(t *testing.T) {
		if !info.GetCapturesWithPause() {
			t.Skip("the backend has no PauseAndCapture")
		}
		source, request := s.load(t, "at-once", layer.Chain{base}), s.request("at-once", "instant", false)
		source.note(t, "-before")
		reconnect := got(source.guest.Suspend(ctx)).ok(t)
		for range 2 {
			got(client.PauseAndCapture(ctx, request)).ok(t)
		}
		require.NoError(t, layer.Clone(s.path("instant", string(layer.Disk)), s.path("disks", "at-once")))
		got(client.Resume(ctx, &hypervisor.Instance{Id: "at-once"})).ok(t)
		reconnect()
		source.note(t, "-after")
		captured := s.collect(t, request)
		got(client.FinishCapture(ctx, request)).ok(t)
		require.Equal(t, "base-before", s.load(t, "from-instant", layer.Chain{base, captured}).note(t, ""))
	})
	t.Run("a capture that is repeated after the plugin's death lacks nothing", func(t *testing.T) {
		source, request := s.load(t, "repeated", layer.Chain{base}), s.request("repeated", "again", false)
		source.note(t, "-kept")
		var captured *layer.Layer
		s.paused(t, source, func() {
			s.collect(t, request)
			crash()
			captured = s.collect(t, request)
			require.NoError(t, layer.Clone(captured.Path(layer.Disk), s.path("disks", "repeated")))
		})
		got(client.FinishCapture(ctx, request)).ok(t)
		require.Equal(t, "base-kept", s.load(t, "from-again", layer.Chain{base, captured}).note(t, ""))
	})
	t.Run("the file that children map never changes", func(t *testing.T) {
		require.Equal(t, before, checksum(t, base.Path(layer.Memory)))
	})
	t.Run("VMMs outlive the plugin, and the next one serves them", func(t *testing.T) {
		crash()
		require.Equal(t, child.GetPid(), s.listed(t)["child"].GetPid())
		s.paused(t, child, func() {})
		require.Equal(t, "base-child-later", child.note(t, ""))
	})
	t.Run("a VMM's death is reported", func(t *testing.T) {
		require.NoError(t, syscall.Kill(int(child.GetPid()), syscall.SIGKILL))
		require.NotEmpty(t, got(client.Wait(ctx, &hypervisor.Instance{Id: "child"})).ok(t).GetReason())
		require.False(t, s.listed(t)["child"].GetRunning())
		got(client.Pause(ctx, &hypervisor.Instance{Id: "child"})).fails(t, errdefs.Conflict)
	})
	t.Run("what cannot work is refused", func(t *testing.T) { s.refusals(t, base) })
	t.Run("stop ends every VMM, and can be repeated", func(t *testing.T) {
		for id, listed := range s.listed(t) {
			for range 2 {
				got(client.Stop(ctx, &hypervisor.Instance{Id: id})).ok(t)
			}
			if listed.GetRunning() {
				arguments, _ := os.ReadFile(fmt.Sprintf("/proc/%d/cmdline", listed.GetPid()))
				require.Empty(t, arguments, "%s still runs", id)
			}
		}
		require.Empty(t, s.listed(t))
	})
}

func (s hypervisorSuite) refusals(t *testing.T, base *layer.Layer) {
	ctx := t.Context()
	got(s.client.Pause(ctx, &hypervisor.Instance{Id: "unknown"})).fails(t, errdefs.NotFound)
	got(s.client.Launch(ctx, &hypervisor.LaunchRequest{Id: "no-link", Dir: s.dir})).fails(t, errdefs.Unsupported)
	load := func(id, state, memoryFile string) error {
		_, err := s.client.Load(ctx, &hypervisor.LoadRequest{
			Id: id, Machine: s.launch(t, id, "base"), State: state,
			Source: &memory.Source{Kind: memory.SourceKind_SOURCE_KIND_FILE, Path: memoryFile},
		})
		return err
	}
	require.ErrorIs(t, load("no-memory", s.path("base", "state"), s.path("base", "absent")), errdefs.NotFound)
	require.NoFileExists(t, s.path("base", "absent"))
	require.NoError(t, os.WriteFile(s.path("base", "cut"), got(os.ReadFile(s.path("base", "state"))).ok(t)[:100], 0o600))
	require.Error(t, load("cut-state", s.path("base", "cut"), base.Path(layer.Memory)))
}

func (s hypervisorSuite) path(directory, name string) string {
	require.NoError(s.root, os.MkdirAll(filepath.Join(s.dir, directory), 0o700))
	return filepath.Join(s.dir, directory, name)
}

// launch gives the VMM a copy of the disk in the directory diskFrom.
func (s hypervisorSuite) launch(t *testing.T, id, diskFrom string) *hypervisor.Machine {
	disk := s.path("disks", id)
	require.NoError(t, layer.Clone(disk, s.path(diskFrom, "disk")))
	request := &hypervisor.LaunchRequest{Id: id, Dir: s.path("vm-"+id, ""), Link: &network.Link{Kind: network.LinkKind_LINK_KIND_ISOLATED}}
	if s.lastUID != nil {
		*s.lastUID++
		request.Confinement = &hypervisor.Confinement{Uid: *s.lastUID, Gid: jailGID, MaxThreads: 512}
	}
	s.root.Cleanup(func() { _, _ = s.client.Stop(context.Background(), &hypervisor.Instance{Id: id}) })
	for range 2 {
		got(s.client.Launch(t.Context(), request)).ok(t)
	}
	return &hypervisor.Machine{Vcpus: 1, MemoryMib: guestMiB, Image: s.image, Disk: disk, Mac: "06:00:00:00:00:02"}
}

func (s hypervisorSuite) connect(t *testing.T, running *hypervisor.VM) vm {
	client := guest.Connect(running.GetChannel(), running.GetChannelKind() == hypervisor.ChannelKind_CHANNEL_KIND_VSOCK)
	s.root.Cleanup(func() { client.Close(errors.New("the suite has ended")) })
	ctx, cancel := context.WithTimeout(t.Context(), guestTimeout)
	defer cancel()
	require.NoError(t, client.AwaitBoot(ctx))
	return vm{running, client}
}

func (s hypervisorSuite) load(t *testing.T, id string, chain layer.Chain) vm {
	top := filepath.Base(chain[len(chain)-1].Dir)
	file := chain[0].Path(layer.Memory)
	if len(chain) > 1 {
		file = s.path("flat", id)
		require.NoError(t, chain.Flatten(layer.Memory, file))
	}
	request := &hypervisor.LoadRequest{
		Id: id, Machine: s.launch(t, id, top), State: s.path(top, "state"),
		Source: &memory.Source{Kind: memory.SourceKind_SOURCE_KIND_FILE, Path: file},
	}
	loaded := got(s.client.Load(t.Context(), request)).ok(t)
	require.Equal(t, loaded.GetPid(), got(s.client.Load(t.Context(), request)).ok(t).GetPid(), "a repeated load")
	return s.connect(t, loaded)
}

// paused makes each call twice, since each must be safe to repeat.
func (s hypervisorSuite) paused(t *testing.T, v vm, meanwhile func()) {
	defer got(v.guest.Suspend(t.Context())).ok(t)()
	for range 2 {
		got(s.client.Pause(t.Context(), &hypervisor.Instance{Id: v.GetId()})).ok(t)
	}
	meanwhile()
	for range 2 {
		got(s.client.Resume(t.Context(), &hypervisor.Instance{Id: v.GetId()})).ok(t)
	}
}

func (s hypervisorSuite) request(id, name string, full bool) *hypervisor.CaptureRequest {
	return &hypervisor.CaptureRequest{Id: id, State: s.path(name, "state"), Memory: s.path(name, string(layer.Memory)), Full: full}
}

// collect returns a layer that was not hashed, which is slow under emulation.
func (s hypervisorSuite) collect(t *testing.T, request *hypervisor.CaptureRequest) *layer.Layer {
	extents := memory.DecodeExtents(got(s.client.Capture(t.Context(), request)).ok(t).GetExtents())
	return &layer.Layer{Dir: filepath.Dir(request.GetMemory()), Parts: map[layer.Part]layer.Content{layer.Memory: {Size: guestMiB << 20, Extents: extents}}}
}

func (s hypervisorSuite) capture(t *testing.T, v vm, name string, full bool) (captured *layer.Layer) {
	request := s.request(v.GetId(), name, full)
	s.paused(t, v, func() {
		captured = s.collect(t, request)
		require.NoError(t, layer.Clone(captured.Path(layer.Disk), s.path("disks", v.GetId())))
	})
	for range 2 {
		got(s.client.FinishCapture(t.Context(), request)).ok(t)
	}
	return captured
}

func checksum(t *testing.T, path string) uint32 {
	file := got(os.Open(path)).ok(t)
	defer file.Close()
	hash := crc32.New(crc32.MakeTable(crc32.Castagnoli))
	got(io.Copy(hash, file)).ok(t)
	return hash.Sum32()
}

func (s hypervisorSuite) listed(t *testing.T) map[string]*hypervisor.VM {
	byID := map[string]*hypervisor.VM{}
	for _, listed := range got(s.client.List(t.Context(), &hypervisor.ListRequest{})).ok(t).GetVms() {
		byID[listed.GetId()] = listed
	}
	return byID
}

// note appends to a file in the guest's memory, and returns all of it.
func (v vm) note(t *testing.T, text string) string {
	output := guest.Capture{Limit: 1 << 10}
	command := guest.Command{Args: []string{"sh", "-c", `printf %s "$0" >>/run/note; cat /run/note`, text}, Timeout: guestTimeout}
	exit := got(v.guest.Run(t.Context(), command, output.Sink())).ok(t)
	require.Zero(t, exit.GetCode(), "%s%s", exit.GetFailure(), output.Bytes(wire.Stream_STREAM_STDERR))
	return string(output.Bytes(wire.Stream_STREAM_STDOUT))
}
