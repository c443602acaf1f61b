//! Finds out which registries the installed package managers use.

use std::collections::BTreeSet;

use crate::{cli::script_jail::ScriptJail, host::Host, policy::hosts::HostPattern};

/// Each package manager names its registry, which may be its built-in one.
const QUESTIONS: &str = r#"
    npm config get registry &
    go env GOPROXY GOSUMDB &
    { conda config --show channel_alias || "${MAMBA_EXE:-micromamba}" config list --all channel_alias; } &
    for python in python3 python; do
        "$python" -m pip config get global.index-url && break
        "$python" -c 'from pip._internal.models.index import PyPI as it; print(it.simple_url, it.file_storage_domain)' && break
    done
    wait
"#;

pub fn ask(host: &Host) -> BTreeSet<HostPattern> {
    let answers = ScriptJail {
        options: &["--network", "none", "--timeout", "60s"],
        script: QUESTIONS,
        ..ScriptJail::default()
    }
    .run(host)
    .unwrap_or_default();
    let words = answers
        .split([' ', '\n', ',', '|'])
        .filter(|word| word.contains('.') && !word.contains('*'));
    words.flat_map(str::parse).collect()
}
