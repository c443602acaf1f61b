//! Feeds the target of `src/fuzz.rs` that `$TARGET` names.

#![no_main]

use std::sync::LazyLock;

use agent_sandbox::fuzz::{TARGETS, Target};

static CHOSEN: LazyLock<Target> = LazyLock::new(|| {
    let wanted = std::env::var("TARGET").unwrap_or_default();
    TARGETS.iter().find(|(name, _)| *name == wanted).expect("$TARGET names no target").1
});

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| CHOSEN(bytes));
