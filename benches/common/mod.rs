//! What the benchmarks share: an ordinary user's home and project, and interleaved timing.

// Each benchmark compiles this module, and uses a part of it.
#![allow(dead_code, unused_imports)]

mod user;

use std::error::Error;
use std::fmt;
use std::process::{Command, ExitCode};
use std::thread::sleep;
use std::time::{Duration, Instant};

pub use user::{TOOLCHAINS, User};

pub type Result<T> = std::result::Result<T, Box<dyn Error>>;

/// Rounds that fill caches and create state, and are not counted.
const WARM_UP: usize = 2;

/// The kernel tears namespaces down after their process has gone. The next run should not pay for that.
const PAUSE: Duration = Duration::from_millis(20);

/// Sorted durations of one command, from spawn to exit.
pub struct Timings(Vec<Duration>);

impl Timings {
    fn milliseconds_at(&self, percentile: usize) -> f64 {
        self.0[self.0.len() * percentile / 100].as_secs_f64() * 1e3
    }

    pub fn median(&self) -> f64 {
        self.milliseconds_at(50)
    }
}

impl fmt::Display for Timings {
    fn fmt(&self, out: &mut fmt::Formatter) -> fmt::Result {
        let [low, median, high] = [10, 50, 90].map(|percentile| self.milliseconds_at(percentile));
        write!(out, "median {median:6.2} ms  (10% {low:.2}, 90% {high:.2})")
    }
}

/// Runs the commands in turn, so that a change in the machine's load falls on all alike.
pub fn interleave<const N: usize>(
    rounds: usize,
    mut commands: [Command; N],
) -> Result<[Timings; N]> {
    take_turns(rounds, |index| output(&mut commands[index]).map(drop))
}

/// The same for `N` actions of any kind, which `act` tells apart by number.
pub fn take_turns<const N: usize>(
    rounds: usize,
    mut act: impl FnMut(usize) -> Result<()>,
) -> Result<[Timings; N]> {
    let mut samples = [const { Vec::new() }; N];
    for round in 0..WARM_UP + rounds {
        for index in (0..N).map(|turn| (round + turn) % N) {
            sleep(PAUSE);
            let start = Instant::now();
            act(index)?;
            samples[index].extend((round >= WARM_UP).then(|| start.elapsed()));
        }
    }
    Ok(samples.map(|mut durations| {
        durations.sort();
        Timings(durations)
    }))
}

pub fn conclude(outcome: Result<()>) -> ExitCode {
    outcome
        .inspect_err(|error| eprintln!("{error}"))
        .map_or(ExitCode::FAILURE, |()| ExitCode::SUCCESS)
}

/// Runs a command that must succeed, and returns its stdout.
pub fn output(command: &mut Command) -> Result<String> {
    let ended = command.output();
    let program = command.get_program().display();
    let ended = ended.map_err(|error| format!("cannot start {program}: {error}"))?;
    if !ended.status.success() {
        let words = String::from_utf8_lossy(&ended.stderr);
        return Err(format!("{program} ended with {}: {words}", ended.status).into());
    }
    Ok(String::from_utf8(ended.stdout)?)
}
