package e2b

import (
	"cmp"
	"math"
	"net/http"
	"strconv"
	"time"

	"github.com/forkd/forkd/core/errdefs"
	"github.com/forkd/forkd/core/sandbox"
)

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
