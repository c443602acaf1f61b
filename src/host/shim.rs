//! A shim: a script under an agent's name, early on `PATH`, that starts the real one in a jail.
//!
//! It is a script because a link whose target has gone is passed over, and the agent would then
//! start unjailed in silence.

use std::{fs::File, io::Read, os::unix::fs::OpenOptionsExt, path::Path};

use crate::text::quoted;

/// How a shim of every version starts.
const START: &str = "#!/bin/sh\n# A shim of agent-sandbox,";

pub fn text(launcher: &Path, command: &str) -> String {
    let (launcher, command) = (quoted(launcher), quoted(command));
    format!(
        "{START} version 1. `agent-sandbox config shims remove` removes it.\n\
         launcher={launcher}\n\
         # In a jail the launcher has another path.\n\
         [ -x \"$launcher\" ] || launcher=agent-sandbox\n\
         exec \"$launcher\" __shim -- {command} \"$@\"\n"
    )
}

pub fn is_shim(path: &Path) -> bool {
    let mut start = [0; START.len()];
    let file = File::options().read(true).custom_flags(libc::O_NONBLOCK).open(path);
    file.and_then(|mut file| file.read_exact(&mut start)).is_ok() && start == START.as_bytes()
}
