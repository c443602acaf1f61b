"""A user who exists only in LDAP. The guest is its own server."""

from pathlib import Path

import pytest
from machine import User, root, switch_to, wait_until

SERVER = """
include /etc/ldap/schema/core.schema
include /etc/ldap/schema/cosine.schema
include /etc/ldap/schema/nis.schema
database ldif
suffix o=lab
directory /srv/ldap
"""


def person(name: str, number: int) -> str:
    return f"""
dn: uid={name},o=lab
objectClass: account
objectClass: posixAccount
cn: {name}
uidNumber: {number}
gidNumber: {number}
homeDirectory: /home/{name}
loginShell: /bin/sh

dn: cn={name}-group,o=lab
objectClass: posixGroup
gidNumber: {number}
memberUid: ada
"""


@pytest.fixture(scope="module")
def ada():
    Path("/srv/slapd.conf").write_text(SERVER)
    Path("/srv/people").write_text(
        "dn: o=lab\nobjectClass: organization\n"
        + person("ada", 70001)
        + person("grace", 70002)
    )
    root("""
        mkdir -p /srv/ldap /run/nslcd
        slapadd -f /srv/slapd.conf -l /srv/people
        slapd -f /srv/slapd.conf -h ldap://127.0.0.1
        printf 'uri ldap://127.0.0.1\nbase o=lab\n' >/etc/nslcd.conf
        sed -Ei 's/^(passwd|group):.*/\\1: files ldap/' /etc/nsswitch.conf
        nslcd
        install -d -o 70001 -g 70001 /home/ada /home/ada/project
    """)
    wait_until(lambda: "grace" in root("getent passwd"))
    yield User(Path("/home/ada"), Path("/home/ada/project"), switch_to(70001))
    root("sed -i 's/ ldap$//' /etc/nsswitch.conf")


def test_the_caller_has_a_name(ada):
    assert "ada" not in Path("/etc/passwd").read_text()
    script = """
        id -un; id -gn; ssh -G host | grep '^user '
        python3 -ISc 'import os, pwd; print(pwd.getpwuid(os.getuid()).pw_dir)'
    """
    expected = ["ada", "ada-group", "user ada", "/home/ada"]
    assert ada.jail("", script).stdout.splitlines() == expected


@pytest.mark.parametrize("options", ["", "--network host"])
def test_others_cannot_be_listed(ada, options):
    script = "getent passwd; getent group; getent -s ldap passwd grace || true"
    assert ada.run(script).stdout.count("grace:*:70002") == 2
    listed = ada.jail(options, script).stdout
    assert "ada:x:70001" in listed and "grace:" not in listed
    assert "grace-group:x:70002:ada" in listed


def test_a_group_from_the_directory_opens_a_setgid_project(ada):
    root("install -d -m 2770 -g 70002 /srv/team")
    team = User(ada.home, Path("/srv/team"), ada.entry)
    team.jail("", "mkdir dir; touch dir/file")
    assert root("stat -c %U:%G /srv/team/dir/file") == "ada:grace-group\n"
