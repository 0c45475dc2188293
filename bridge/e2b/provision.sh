# Gives an image what E2B's SDKs and their users count on: some programs, and the user `user`, who may use sudo.
set -e
missing=
for need in bash:bash sudo:sudo curl:curl git:git ss:iproute2 pgrep:procps; do
	command -v "${need%:*}" >/dev/null || missing="$missing ${need#*:}"
done
# shellcheck disable=SC2086 # one word for each package
add_packages() {
	if command -v apt-get >/dev/null; then
		apt-get update -qq && DEBIAN_FRONTEND=noninteractive apt-get install -qq --no-install-recommends ca-certificates $missing
	else
		apk add --no-cache $missing
	fi
}
[ -z "$missing" ] || add_packages || echo "warning: these packages could not be installed:$missing"
id -u user >/dev/null 2>&1 || useradd --create-home --shell /bin/bash user || adduser -D user
mkdir -p /code /etc/sudoers.d /usr/local
echo 'user ALL=(ALL:ALL) NOPASSWD: ALL' >/etc/sudoers.d/user
chmod 0440 /etc/sudoers.d/user
find /code /usr/local -type d -exec chmod a+rwx {} +
