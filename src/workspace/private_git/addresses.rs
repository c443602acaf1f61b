//! Tells whether git outside may be given a remote's address that a jail chose.

use std::path::{Component, Path};

use crate::host::paths::Resolver;

/// What is known of the host's files.
pub struct Places<'a> {
    pub home: &'a Path,
    /// Whether a jail can, or could, write in the directory at this real path.
    pub is_writable: &'a dyn Fn(&Path) -> bool,
}

impl Places<'_> {
    /// Whether fetching from this address, or pushing to it, runs nothing that a jail wrote.
    pub fn is_safe_address(&self, address: &str) -> bool {
        // `NAME::` starts the program `git-remote-NAME`, as does an unknown scheme.
        if address.contains("::") {
            return false;
        }
        match address.split_once("://") {
            Some(("file", path)) => !path.contains('%') && self.is_safe_path(path.as_ref()),
            Some((scheme, rest)) => {
                let (server, path) = rest.split_at(rest.find('/').unwrap_or(rest.len()));
                match scheme {
                    "https" | "http" | "git" => is_server(server) && is_plain_path(path),
                    "ssh" => self.is_safe_over_ssh(server, path),
                    _ => false,
                }
            }
            None => match address.split_once(':').filter(|(server, _)| !server.contains('/')) {
                Some((server, path)) => self.is_safe_over_ssh(server, path),
                None => self.is_safe_path(address.as_ref()),
            },
        }
    }

    /// The server may be this machine, or share its disks. The user `git` is a forge's.
    fn is_safe_over_ssh(&self, server: &str, path: &str) -> bool {
        let here = path.strip_prefix("/~/").or(path.strip_prefix("~/")).unwrap_or(path);
        is_server(server)
            && is_plain_path(path)
            && (server.starts_with("git@")
                || (!here.contains(['~', '%']) && self.is_safe_path(&self.home.join(here))))
    }

    /// A push to a path runs that repository's hooks. The guard checks the repository at the top of
    /// a writable tree, but a jail can make a bare one anywhere below. Where a relative path leads
    /// depends on the work tree in which git is run.
    fn is_safe_path(&self, path: &Path) -> bool {
        let real = Resolver::default().resolve(path);
        let mut steps = real.links.iter().map(|link| &link.path).chain([&real.path]);
        path.is_absolute()
            && path.components().all(|part| part != Component::ParentDir)
            && steps.all(|step| {
                !step.starts_with("/proc") && !step.parent().is_some_and(self.is_writable)
            })
    }
}

/// A host, perhaps with a user and a port, of which no part could pass for an option.
fn is_server(server: &str) -> bool {
    server.split('@').all(|part| {
        part.starts_with(|c: char| c.is_ascii_alphanumeric())
            && part.chars().all(|c| c.is_ascii_alphanumeric() || "._-:".contains(c))
    })
}

fn is_plain_path(path: &str) -> bool {
    !path.starts_with('-')
        && !path.contains("%0")
        && path.chars().all(|c| c.is_alphanumeric() || "/._-~+%@,".contains(c))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_an_address_that_starts_no_program_of_the_jails_is_safe() {
        let is_writable = |dir: &Path| dir.starts_with("/nowhere/project");
        let places = Places { home: "/nowhere".as_ref(), is_writable: &is_writable };
        for safe in [
            "https://me@example.org:8443/a/b.git",
            "git@example.org:project/b.git",
            "ssh://git@example.org:22/~me/b",
            "login.example.org:repositories/b",
            "/nowhere/else/b.git",
            "file:///nowhere/project",
        ] {
            assert!(places.is_safe_address(safe), "{safe}");
        }
        for other in [
            "ext::sh -c x",
            "x::https://example.org/",
            "helper://example.org/",
            "-oProxyCommand=x:b",
            "ssh://-oProxyCommand=x/b",
            "ssh://me@-x/b",
            "ssh://a`x`/b",
            "example.org:-x",
            "https://example.org/%0ahost",
            "localhost:project/b.git",
            "ssh://localhost/nowhere/project/b.git",
            "ssh://localhost/~me/project/b.git",
            "/nowhere/project/b.git",
            "/nowhere/project/link/../../b.git",
            "file:///nowhere/pro%6aect/b.git",
            "/proc/self/cwd/b.git",
            "~/project/b.git",
            "../b.git",
            "",
        ] {
            assert!(!places.is_safe_address(other), "{other}");
        }
    }
}
