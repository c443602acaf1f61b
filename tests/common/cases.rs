//! Runs each test as each kind of caller, and shows what this host cannot run as ignored.

use std::process::ExitCode;

use libtest_mimic::{Arguments, Trial};
use nix::unistd::geteuid;

use super::tools;
use super::world::{Caller, World};

/// What a test asks of the host.
#[derive(Clone, Copy)]
pub enum Need {
    /// Only these callers; by default a test runs as all three.
    Callers(&'static [Caller]),
    /// At least this Landlock ABI.
    Landlock(i64),
    Program(&'static str),
    /// A description, and whether the host fits it.
    Host(&'static str, fn() -> bool),
}

impl Need {
    fn lack(self) -> Option<String> {
        match self {
            Self::Landlock(abi) if landlock_abi() < abi => Some(format!("Landlock ABI {abi}")),
            Self::Program(name) if !tools::is_installed(name) => Some(name.to_owned()),
            Self::Host(description, fits) if !fits() => Some(description.to_owned()),
            _ => None,
        }
    }
}

pub struct Case {
    pub name: &'static str,
    pub test: fn(&mut World),
    pub needs: &'static [Need],
}

/// Defines a module's `CASES` from its test functions: `cases![one, other: [Need::Landlock(6)]]`.
#[macro_export]
macro_rules! cases {
    ($($test:ident $(: [$($need:expr),+])?),+ $(,)?) => {
        pub const CASES: &[$crate::common::Case] = &[$($crate::common::Case {
            name: concat!(module_path!(), "::", stringify!($test)),
            test: $test,
            needs: &[$($($need),+)?],
        }),+];
    };
}

/// The `main` of a test binary with `harness = false`.
pub fn run_cases(modules: &[&'static [Case]]) -> ExitCode {
    run_prepared_cases(|_| (), modules)
}

/// As `run_cases`, with a first step that all tests share.
pub fn run_prepared_cases(prepare: fn(&mut World), modules: &[&'static [Case]]) -> ExitCode {
    let trials = modules.iter().copied().flatten().flat_map(|case| {
        [Caller::Ordinary, Caller::Root, Caller::RootAsGuest]
            .into_iter()
            .filter_map(|caller| trial(case, caller, prepare))
    });
    libtest_mimic::run(&Arguments::from_args(), trials.collect()).exit_code()
}

fn trial(case: &'static Case, caller: Caller, prepare: fn(&mut World)) -> Option<Trial> {
    if case.needs.iter().any(|need| matches!(need, Need::Callers(only) if !only.contains(&caller)))
    {
        return None;
    }
    let mut lacks: Vec<_> = case.needs.iter().filter_map(|need| need.lack()).collect();
    if caller != Caller::Ordinary && !geteuid().is_root() {
        lacks.push("root".to_owned());
    }
    let suffix = match caller {
        Caller::Ordinary => "as_user",
        Caller::Root => "as_root",
        Caller::RootAsGuest => "as_guest_root",
    };
    let (_binary, name) = case.name.split_once("::").unwrap();
    // The reason is part of the name, because every runner shows that.
    let reason =
        if lacks.is_empty() { String::new() } else { format!(" (needs {})", lacks.join(", ")) };
    let trial = Trial::test(format!("{name}::{suffix}{reason}"), move || {
        let mut world = World::new(caller);
        prepare(&mut world);
        (case.test)(&mut world);
        Ok(())
    });
    Some(trial.with_ignored_flag(!lacks.is_empty()))
}

/// The kernel's Landlock ABI, or 0 without Landlock.
pub fn landlock_abi() -> i64 {
    const ASK_VERSION: usize = 1;
    if super::old_kernel::filter().is_some() {
        return 0;
    }
    // SAFETY: with this flag the call reads no memory.
    unsafe { libc::syscall(libc::SYS_landlock_create_ruleset, 0usize, 0usize, ASK_VERSION) }.max(0)
}
