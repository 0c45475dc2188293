package e2e

import (
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/forkd/forkd/core/base/testenv"
)

func TestSQLitesWALModeAdmitsOneSandboxAtATime(t *testing.T) {
	testenv.NotInLab(t)
	testenv.Slow(t) // SQLite retries for ten seconds
	pair := shared.mounting(t, 2, shared.newVolume(t))
	const connect = "import sqlite3; db = sqlite3.connect('/data/db', timeout=0, isolation_level=None)\n"
	pair[0].eval(t, connect+"db.executescript('pragma journal_mode=wal; create table t(n); insert into t values (1)')")
	pair[0].sh(t, `python3 -c "`+connect+`db.execute('insert into t values (2)')"`)
	require.Contains(t, text(pair[1].tryEval(t, connect+"db.execute('insert into t values (3)')").Error), "locking protocol")

	pair[0].eval(t, "db.execute('insert into t values (4)'); db.close()")
	require.Equal(t, "[(1,), (2,), (4,), (5,)]", pair[1].eval(t, "db.execute('insert into t values (5)'); db.execute('select n from t').fetchall()"))
}
