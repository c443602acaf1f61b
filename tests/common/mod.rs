//! What the integration tests share. Each test gets a [`World`]: a scratch home and project, and
//! commands that start there with a cleared environment.
//!
//! ```ignore
//! let world = World::new(Caller::Ordinary);
//! world.write("~/.ssh/id_ed25519", "key");
//! assert_eq!(world.probe(&[], &["read", &world.path("~/.ssh/id_ed25519")]), "ENOENT");
//! assert_eq!(world.sh(&["--env", "A=1"], "echo $A").run().success(), "1");
//! ```

// Every test binary compiles this module, and each uses a part of it.
#![allow(dead_code, unused_imports)]

mod cases;
mod namespaces;
mod old_kernel;
mod process;
mod terminal;
pub mod tls;
mod tools;
mod world;

pub use cases::{Case, Need, landlock_abi, run_cases, run_prepared_cases};
pub use namespaces::SERVER_ADDRESS;
pub use old_kernel::as_on_old_kernel;
pub use process::{Outcome, Run, Running, wait_until};
pub use terminal::Terminal;
pub use tools::SYSTEM_PATH;
pub use world::{Caller, World};
