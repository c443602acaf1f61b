//! The jail, tested through the binary on the real kernel.
//!
//! Each test runs as an ordinary user, as root, and as root in someone else's checkout, in network
//! and mount namespaces of its own. A refusal stands beside its allowed twin and asserts the errno,
//! so that a broken probe cannot pass.

#[path = "../common/mod.rs"]
mod common;
mod site;

mod apply;
mod apply_history;
mod changes;
mod checkpoints;
mod configuration;
mod credentials;
mod drafts;
mod drafts_applied;
mod environment;
mod git;
mod git_settings;
mod grants;
mod guard;
mod guard_content;
mod harness;
mod homes;
mod identity;
mod imports;
mod landlock;
mod live_paths;
mod live_shell;
mod masking;
mod network;
mod nothing_lost;
mod objects;
mod patterns;
mod processes;
mod records;
mod release;
mod secrets;
mod shims;
mod signals;
mod sockets;
mod streams;
mod supervisor;
mod syscalls;
mod taint;
mod terminal;
mod undo;
mod usage;
mod user_git;
mod view;
mod work_trees;

use site::Site;

fn main() -> std::process::ExitCode {
    common::run_prepared_cases(
        |world| world.settle(&[]),
        &[
            changes::CASES,
            checkpoints::CASES,
            apply::CASES,
            apply_history::CASES,
            configuration::CASES,
            credentials::CASES,
            drafts::CASES,
            drafts_applied::CASES,
            environment::CASES,
            git::CASES,
            git_settings::CASES,
            grants::CASES,
            guard::CASES,
            guard_content::CASES,
            harness::CASES,
            homes::CASES,
            identity::CASES,
            imports::CASES,
            landlock::CASES,
            live_paths::CASES,
            live_shell::CASES,
            masking::CASES,
            network::CASES,
            nothing_lost::CASES,
            objects::CASES,
            patterns::CASES,
            processes::CASES,
            records::CASES,
            release::CASES,
            secrets::CASES,
            shims::CASES,
            signals::CASES,
            sockets::CASES,
            streams::CASES,
            supervisor::CASES,
            syscalls::CASES,
            taint::CASES,
            terminal::CASES,
            undo::CASES,
            usage::CASES,
            user_git::CASES,
            view::CASES,
            work_trees::CASES,
        ],
    )
}
