//! The jail, tested through the binary on the real kernel.
//!
//! Each test runs as an ordinary user, as root, and as root in someone else's checkout. A refusal
//! stands beside its allowed twin and asserts the errno, so that a broken probe cannot pass.

#[path = "../common/mod.rs"]
mod common;

mod harness;

fn main() -> std::process::ExitCode {
    common::run_cases(&[harness::CASES])
}
