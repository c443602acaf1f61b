//! What the subcommands have in common: how they answer, and how they end.

use std::{error::Error, io::Write};

use rustix::process::{DumpableBehavior, set_dumpable_behavior};

use crate::{supervisor::End, sys::signals};

/// An exit status, or a failure of our own.
pub type Outcome = Result<u8, Box<dyn Error>>;

/// Writes a subcommand's answer. A reader that has seen enough is no failure.
pub fn print(text: &str) -> std::io::Result<()> {
    match std::io::stdout().write_all(text.as_bytes()) {
        Err(error) if error.kind() == std::io::ErrorKind::BrokenPipe => Ok(()),
        result => result,
    }
}

pub fn has_jail_variables() -> bool {
    ["SANDBOX_ACTIVE", "SANDBOX_PROJECT_DIR"].iter().all(|name| std::env::var_os(name).is_some())
}

/// In a jail these would act on its private home, and so seem to work.
pub fn outside_only(command: &str) -> Result<(), String> {
    match has_jail_variables() {
        true => Err(format!(
            "`{command}` does not work inside a jail; the user can run it in another terminal"
        )),
        false => Ok(()),
    }
}

/// Ends as the command did.
pub fn pass_on(end: End) -> Outcome {
    match end {
        End::Exited(status) => Ok(status),
        End::Killed { signal, typed } => {
            // A core of ours would hold the keys, and could take the place of the command's.
            set_dumpable_behavior(DumpableBehavior::NotDumpable)?;
            signals::raise_default(if typed { 0 } else { std::process::id() as i32 }, signal)?;
            // PID 1 of a container survives its own signals.
            Ok(128 + signal as u8)
        }
    }
}
