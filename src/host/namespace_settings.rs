//! The host's settings that can forbid namespaces, and the AppArmor profile that allows them.

use std::{fs, path::PathBuf};

/// The content of a file in `/proc`, or nothing.
pub fn setting(path: &str) -> String {
    fs::read_to_string(path).unwrap_or_default().trim().into()
}

pub fn is_switched_off(kind: &str) -> bool {
    setting(&format!("/proc/sys/user/max_{kind}_namespaces")) == "0"
}

pub fn own_path() -> PathBuf {
    std::env::current_exe().unwrap_or_default()
}

/// An AppArmor profile for this binary, and for later versions that are installed beside it.
pub fn apparmor_profile() -> String {
    let path = own_path()
        .to_string_lossy()
        .replace(['"', '\\', '[', ']', '{', '}', '*'], "?")
        .replace(env!("CARGO_PKG_VERSION"), "*");
    include_str!("../../packaging/apparmor").replace("/usr/bin/agent-sandbox", &path)
}
