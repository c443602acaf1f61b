# Wraps a finished binary: nothing is stripped or linked, and every rpm since RHEL 7 can unpack it.
%global __os_install_post %{nil}
%global _build_id_links none
%global _binary_payload w6.gzdio
%global _buildhost localhost

Name: agent-sandbox
Version: @VERSION@
Release: 1
Summary: @SUMMARY@
License: MIT
URL: @ADDRESS@
AutoReqProv: no
Requires: glibc >= 2.17

%description
The command can write only the project, sees no credential, and reaches only allowed hosts.

%install
cp -a "@FILES@/." %{buildroot}

%files
%dir /etc/agent-sandbox
%config(noreplace) /etc/agent-sandbox/config.toml
/usr/bin/agent-sandbox
/usr/share/agent-sandbox
/usr/share/bash-completion/completions/*
/usr/share/fish/vendor_completions.d/*
/usr/share/zsh/site-functions/*
%doc /usr/share/doc/agent-sandbox
%doc /usr/share/man/man1/*
