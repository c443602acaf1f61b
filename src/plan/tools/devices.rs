//! Grants the host's GPUs and, on the host's network, its high-speed network devices.

use std::path::{Path, PathBuf};

use crate::{
    plan::context::Context,
    policy::{
        files::{Access, FileRule},
        network::Mode,
        source::Source,
        wildcard::glob_matches,
    },
    sys::read::paths_in,
};

include!(concat!(env!("OUT_DIR"), "/devices.rs"));

/// Whether this machine has a high-speed network device.
pub fn has_fabric() -> bool {
    FABRICS
        .iter()
        .filter_map(|entry| entry.split(" ? ").last())
        .any(|sign| Path::new(sign).exists())
}

pub fn present(context: &Context) -> Vec<FileRule> {
    let Context { host, policy, .. } = context;
    let gpus = GPUS.iter().filter(|_| policy.gpus.as_ref().is_none_or(|wanted| wanted.value));
    let fabrics = FABRICS.iter().filter(|_| policy.network.mode.value == Mode::Host);
    let matches = |pattern: &str, path: &Path| {
        glob_matches(pattern.as_bytes(), path.as_os_str().as_encoded_bytes())
    };
    let paths = gpus.chain(fabrics).flat_map(|entry| match entry.split_once(" ? ") {
        None => vec![PathBuf::from(entry)],
        Some((_, sign)) if host.paths.entry(sign.as_ref()).is_err() => Vec::new(),
        Some((pattern, _)) => {
            let listed = Path::new(pattern).parent().into_iter().flat_map(paths_in);
            listed.filter(|path| matches(pattern, path)).collect()
        }
    });
    let allowed =
        paths.filter(|path| !policy.site.devices.iter().any(|denied| matches(&denied.value, path)));
    allowed
        .map(|path| FileRule::new(Access::Device, path, Source::built_in("the host's devices")))
        .collect()
}
