package e2b

import (
	"cmp"
	"math"
	"net/http"
	"net/url"
	"strconv"
	"time"

	"github.com/forkd/forkd/core/errdefs"
	"github.com/forkd/forkd/core/sandbox"
	"github.com/forkd/forkd/core/tenant/audit"
)

const (
	// envdVersion makes the SDKs use all that the bridge can do.
	envdVersion = "0.6.4"
	// noDomain keeps an SDK from making host names under E2B's own.
	noDomain = "forkd.invalid"
)

// never is the end of a sandbox that has no time to live.
var never = time.Date(9000, 1, 1, 0, 0, 0, 0, time.UTC)

type identity struct {
	TemplateID  string `json:"templateID"`
	Alias       string `json:"alias"`
	SandboxID   string `json:"sandboxID"`
	ClientID    string `json:"clientID"`
	EnvdVersion string `json:"envdVersion"`
}

type access struct {
	Domain       string `json:"domain"`
	AccessToken  string `json:"envdAccessToken"`
	TrafficToken string `json:"trafficAccessToken"`
}

type created struct {
	identity
	access
}

type listed struct {
	identity
	StartedAt    time.Time         `json:"startedAt"`
	EndAt        time.Time         `json:"endAt"`
	CPUCount     int               `json:"cpuCount"`
	MemoryMB     int64             `json:"memoryMB"`
	DiskSizeMB   int64             `json:"diskSizeMB"`
	State        sandbox.State     `json:"state"`
	Metadata     map[string]string `json:"metadata,omitempty"`
	VolumeMounts []mount           `json:"volumeMounts,omitempty"`
}

type detail struct {
	listed
	access
	AllowInternetAccess bool           `json:"allowInternetAccess"`
	Network             network        `json:"network"`
	Lifecycle           map[string]any `json:"lifecycle"`
}

func identityOf(record sandbox.Record) identity {
	return identity{record.SnapshotTag, record.SnapshotTag, record.ID, "forkd", envdVersion}
}

func (p *controlPlane) created(r *http.Request, record sandbox.Record) created {
	domain, tokenID := cmp.Or(p.Engine.Config.ProxyDomain, noDomain), audit.Of(r.Context()).TokenID
	if port := (&url.URL{Host: r.Host}).Port(); port != "" && domain != noDomain {
		domain += ":" + port
	}
	return created{identityOf(record), access{domain, sign(p.Server, accessHeader, record.ID, tokenID), sign(p.Server, trafficHeader, record.ID, tokenID)}}
}

// startOf is as precise as the SDKs, which send it back in filters.
func startOf(record sandbox.Record) time.Time { return record.CreatedAt.Truncate(time.Microsecond) }

func (p *controlPlane) listed(record sandbox.Record) listed {
	described := listed{
		identity: identityOf(record), StartedAt: startOf(record), EndAt: cmp.Or(record.ExpiresAt, never).Truncate(time.Microsecond),
		CPUCount: record.VCPUs, MemoryMB: record.MemoryMiB, DiskSizeMB: cmp.Or(record.DiskMiB, p.Engine.Local.MachineOf(record).DiskMiB), State: record.State, Metadata: record.Labels,
	}
	for _, each := range record.Volumes {
		described.VolumeMounts = append(described.VolumeMounts, mount{each.Name, each.Path})
	}
	return described
}

func (p *controlPlane) detail(r *http.Request, record sandbox.Record) detail {
	lifecycle := map[string]any{"onTimeout": "kill", "autoResume": record.Lifecycle.WakeOnTraffic}
	if record.Lifecycle.Pause {
		lifecycle["onTimeout"] = "pause"
	}
	online := record.Network.Allow == nil || len(record.Network.Allow) > 0
	return detail{p.listed(record), p.created(r, record).access, online, networkOf(record), lifecycle}
}

// sampleStep is how far apart E2B's samples are, so each stands for that long.
const sampleStep = 5 * time.Second

type metric struct {
	Timestamp     time.Time `json:"timestamp"`
	TimestampUnix int64     `json:"timestampUnix"`
	CPUCount      int       `json:"cpuCount"`
	CPUUsedPct    float64   `json:"cpuUsedPct"`
	MemUsed       uint64    `json:"memUsed"`
	MemTotal      uint64    `json:"memTotal"`
	MemCache      uint64    `json:"memCache"`
	DiskUsed      uint64    `json:"diskUsed"`
	DiskTotal     uint64    `json:"diskTotal"`
}

// metrics takes one sample, if the range includes the present. None is taken unasked, since an idle guest must stay quiet.
func (p *controlPlane) metrics(r *http.Request, record sandbox.Record, _ none) (reply, error) {
	query, now := r.URL.Query(), time.Now().UTC().Truncate(time.Second)
	start, startErr := strconv.ParseInt(cmp.Or(query.Get("start"), "0"), 10, 64)
	end, endErr := strconv.ParseInt(cmp.Or(query.Get("end"), strconv.Itoa(math.MaxInt64)), 10, 64)
	if startErr != nil || endErr != nil {
		return reply{}, errdefs.Invalid.Errorf("start and end are Unix times in seconds")
	} else if record.State != sandbox.Running || start > now.Unix() || end < now.Add(-sampleStep).Unix() {
		return reply{http.StatusOK, []metric{}}, nil
	}
	usage, err := p.Engine.Commands.Usage(r.Context(), record.ID)
	return reply{http.StatusOK, []metric{{
		now, now.Unix(), record.VCPUs, float64(min(usage.GetBusyPerMille(), 1000)) / 10,
		usage.GetMemoryUsed(), usage.GetMemoryTotal(), usage.GetMemoryCached(), usage.GetDiskUsed(), usage.GetDiskTotal(),
	}}}, err
}
