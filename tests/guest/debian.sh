# shellcheck shell=bash
# Makes the parts of a guest from Debian's packages. Sourced by the scripts beside it.

cache=${AGENT_SANDBOX_TEST_CACHE:-/var/tmp/agent-sandbox-tests}/guests
PATH=$PATH:/usr/sbin:/sbin
mkdir -p "$cache"

# host_packages NAME...: installs those that this machine lacks.
host_packages() {
    local name missing=()
    for name; do
        [[ $(dpkg-query -Wf '${db:Status-Status}' "$name" 2>/dev/null) == installed ]] || missing+=("$name")
    done
    ((${#missing[@]})) || return 0
    apt-get update -qq
    DEBIAN_FRONTEND=noninteractive apt-get install -qq --no-install-recommends "${missing[@]}" >/dev/null
}

# host_tools EMULATOR
host_tools() { host_packages "$1" cpio debian-archive-keyring e2fsprogs kmod mmdebstrap xz-utils; }

# The archive from which this machine takes its own release.
mirror() {
    local release
    release=$(sed -n 's/^VERSION_CODENAME=//p' /etc/os-release)
    # shellcheck disable=SC2016
    apt-get indextargets --no-release-info --format '$(RELEASE) $(REPO_URI)' |
        awk -v release="$release" '$1 == release && !seen++ { print $2 } END { exit !seen }'
}

# apt_for RELEASE ARCHITECTURE TOOL ARGUMENT...: apt, with lists apart from this machine's.
apt_for() {
    local state=$cache/apt/$1-$2
    local options=(
        -o "Dir::Etc::SourceList=$state/sources.list" -o Dir::Etc::SourceParts=/dev/null
        -o "Dir::State::Lists=$state/lists" -o Dir::State::status=/dev/null -o "Dir::Cache=$state"
        -o "APT::Architecture=$2" -o "APT::Architectures=$2" -o APT::Sandbox::User=root
        -o Acquire::Languages=none -o Acquire::Retries=3
        -o Acquire::IndexTargets::deb::DEP-11::DefaultEnabled=false
    )
    # The archive drops what is superseded, so an old list names files that are gone.
    if [[ -z $(find "$state/updated" -mmin -60 2>/dev/null) ]]; then
        mkdir -p "$state"/{lists,archives}/partial
        echo "deb [signed-by=/usr/share/keyrings/debian-archive-keyring.gpg] $(mirror) $1 main" \
            >"$state/sources.list"
        apt-get "${options[@]}" update -qq --error-on=any >&2
        touch "$state/updated"
    fi
    "$3" "${options[@]}" "${@:4}"
}

# unpack DIRECTORY RELEASE ARCHITECTURE PACKAGE...
unpack() {
    local package
    mkdir -p "$1"
    (cd "$1" && apt_for "$2" "$3" apt-get download -qq "${@:4}")
    for package in "$1"/*.deb; do
        dpkg-deb --extract "$package" "$1"
        rm "$package"
    done
}

# part NAME MAKER ARGUMENT...: runs `MAKER $cache/NAME ARGUMENT...`, unless that is done.
part() {
    local directory=$cache/$1 recipe
    recipe=$(declare -f "$2" && echo "$@")
    [[ $(cat "$directory/recipe" 2>/dev/null) == "$recipe" ]] && return
    echo "making $1" >&2
    rm -rf "$directory"
    mkdir "$directory"
    "$2" "$directory" "${@:3}"
    echo "$recipe" >"$directory/recipe"
}

# kernel DIRECTORY RELEASE ARCHITECTURE [MODULE...]: `vmlinuz`, and an `initrd` with the modules that
# all guests use, and these.
kernel() {
    local tree=$1/tree initrd=$1/contents package version module order=100
    package=$(apt_for "$2" "$3" apt-cache depends "linux-image-cloud-$3" | sed -n 's/^ *Depends: //p')
    unpack "$tree" "$2" "$3" "$package" busybox-static
    version=${package#linux-image-}
    [[ -e $tree/lib ]] || ln -s usr/lib "$tree/lib"
    mv "$tree/boot/vmlinuz-$version" "$1/vmlinuz"
    depmod --basedir "$tree" "$version"
    mkdir -p "$initrd"/{modules,dev,root}
    find "$tree" -type f -name busybox -executable -exec cp {} "$initrd" \;
    modprobe --config /dev/null --dirname "$tree" --set-version "$version" --show-depends --all \
        virtio_pci virtio_blk crc32c_generic ext4 autofs4 nfsd nfsv3 nfsv4 "${@:4}" |
        awk '$1 == "insmod" && !seen[$2]++ { print $2 }' |
        while read -r module; do
            # The names sort in the order of loading.
            order=$((order + 1))
            xz --decompress --stdout --force "$module" >"$initrd/modules/$order"
        done
    (cd "$initrd" && find . | cpio --quiet --create --format newc) >"$1/initrd"
    rm -r "$tree" "$initrd"
}

# disk DIRECTORY: turns its `tree` into `disk`.
disk() {
    echo guest >"$1/tree/etc/hostname"
    echo '127.0.0.1 localhost guest' >"$1/tree/etc/hosts"
    : >"$1/tree/etc/resolv.conf"
    mke2fs -q -t ext4 -O ^has_journal -d "$1/tree" "$1/disk" 2G >/dev/null
    rm -r "$1/tree"
}

# cluster_system DIRECTORY SYSTEM: the Slurm suite's system, to be started without systemd.
cluster_system() {
    cp --archive "$2" "$1/tree"
    rm -r "$1"/tree/{usr/lib/systemd/systemd,usr/share/doc,var/cache/apt,var/lib/apt}
    disk "$1"
}

# Only unpacked, since this machine cannot run the packages' scripts.
arm64_system() {
    unshare --mount mmdebstrap --quiet --variant=extract --architectures=arm64 \
        --include='?essential' --include=git,mawk,mount,procps bookworm "$1/tree" "$(mirror)"
    ln -s mawk "$1/tree/usr/bin/awk"
    cp "$1/tree/usr/share/base-passwd/passwd.master" "$1/tree/etc/passwd"
    cp "$1/tree/usr/share/base-passwd/group.master" "$1/tree/etc/group"
    cp "$1/tree/usr/share/libc-bin/nsswitch.conf" "$1/tree/etc"
    install -m 640 /dev/null "$1/tree/etc/shadow"
    disk "$1"
}

arm64_parts() {
    host_tools qemu-system-arm
    part 6.1-arm64 kernel bookworm arm64
    part arm64 arm64_system
}
