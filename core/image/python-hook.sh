# mmdebstrap runs this on the host once the packages are in. $1 is the new root.
set -eu
umask 022

chroot "$1" useradd --uid 1000 --user-group --create-home --shell /bin/bash user
echo 'user ALL=(ALL:ALL) NOPASSWD: ALL' >"$1/etc/sudoers.d/user"
chmod 0440 "$1/etc/sudoers.d/user"

printf '[global]\nroot-user-action = ignore\ndisable-pip-version-check = true\n' >"$1/etc/pip.conf"
# Python leaves a folder off sys.path unless it exists when the interpreter starts.
mkdir -p "$1/usr/local/lib/python3.11/dist-packages"
# Otherwise every child would compile for itself what the packages left out.
chroot "$1" python3 -m compileall -q /usr/lib/python3.11 /usr/lib/python3/dist-packages

# These came from the build host. The agent fills them in at boot.
for name in hostname machine-id resolv.conf; do
	rm -f "$1/etc/$name"
	: >"$1/etc/$name"
done
printf '127.0.0.1\tlocalhost\n::1\tlocalhost ip6-localhost ip6-loopback\n' >"$1/etc/hosts"
# A mirror's password is not the guest's to know.
sed -i 's,://[^/ ]*@,://,' "$1/etc/apt/sources.list"
