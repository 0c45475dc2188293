# Brings the stack up, and makes $marker once each container is healthy, runs with no check, or has ended well.
# `up --wait` would take the last for a failure.
# shellcheck disable=SC2154 # marker and file are set before this
compose() { docker compose --progress plain --ansi never --file "$file" "$@"; }
fail() {
	compose logs --tail 20
	echo "$1"
	exit 1
}
compose up --detach --no-build || fail "The stack did not start."
format='{{index .Config.Labels "com.docker.compose.service"}} is {{.State.Status}} ({{.State.ExitCode}}){{if and .State.Running .State.Health}} and {{.State.Health.Status}}{{end}}'
containers=$(docker ps --all --quiet --filter "label=com.docker.compose.project.config_files=$file")
# shellcheck disable=SC2086 # one word for each
while states=$(docker inspect --format "$format" $containers); do
	failed=$(echo "$states" | grep -E 'unhealthy$|is (exited|dead) \([^0]') && fail "$failed"
	echo "$states" | grep -qE 'and starting$|is (created|restarting)' || exec touch "$marker"
	sleep 1
done
exit 1
