package local

import (
	"errors"
	"fmt"
	"log/slog"
	"os"

	"github.com/forkd/forkd/core/config"
	"github.com/forkd/forkd/core/vm"
	"github.com/forkd/forkd/core/vm/backend"
)

func checkFilter(set *backend.Set) error {
	if warning := set.Hypervisor.Info.GetFilterWarning(); warning != "" {
		return errors.New(warning)
	}
	return nil
}

func (r *report) addConfinement(cfg config.Config, set *backend.Set) {
	verdict := Warn
	if cfg.Jail != nil && *cfg.Jail {
		verdict = Fail
	}
	r.add("jail", fmt.Sprintf("each VMM has one, and a uid of its own above %d", cfg.JailFirstID), vm.CheckJails(cfg, set), verdict)
	r.add("seccomp", "the VMM has a filter of its own", checkFilter(set), Warn)
}

func logConfinement(cfg config.Config, set *backend.Set) {
	// A plain user need not hear at each start that jails are for root.
	if err := vm.CheckJails(cfg, set); err != nil && os.Geteuid() == 0 {
		slog.Warn(err.Error())
	}
	if err := checkFilter(set); err != nil {
		slog.Warn(err.Error())
	}
}
