//! What a jail costs to start, beside bubblewrap, and what it costs while the command waits.
//!
//! `cargo bench --bench launch` needs `bwrap` and `git`. Only root can read init's memory.

mod common;

use std::io::{ErrorKind, Read, Write};
use std::path::PathBuf;
use std::process::{Command, ExitCode, Stdio};
use std::thread::sleep;
use std::time::Duration;
use std::{env, fs};

use common::{Result, TOOLCHAINS, User, interleave, output};

const ROUNDS: usize = 200;
const IDLE: Duration = Duration::from_secs(5);

fn main() -> ExitCode {
    let outcome =
        User::new().and_then(|user| [launch, extras, idle].iter().try_for_each(|part| part(&user)));
    outcome
        .inspect_err(|error| eprintln!("{error}"))
        .map_or(ExitCode::FAILURE, |()| ExitCode::SUCCESS)
}

fn launch(user: &User) -> Result<()> {
    let list = ["cat", "/proc/self/mountinfo"];
    let our_mounts = output(&mut user.jail(&list))?.lines().count();
    let their_mounts = output(&mut bubblewrap(user, &list)?)?.lines().count();
    let version = output(user.command("bwrap").arg("--version"))?;

    let [ours, theirs] = interleave(ROUNDS, [user.jail(&["true"]), bubblewrap(user, &["true"])?])?;
    println!("`true` from spawn to exit, {ROUNDS} interleaved runs");
    println!("  {:18} {ours}  {our_mounts} mounts", "agent-sandbox");
    println!("  {:18} {theirs}  {their_mounts} mounts", version.trim());
    println!("  ratio {:.2} (the aim is at most 1.00)", ours.median() / theirs.median());
    Ok(())
}

/// What a brokered key, an agent's profile, many rules and a huge repository each add.
fn extras(user: &User) -> Result<()> {
    let with_key = |arguments: &[&str]| {
        let mut command = user.jail(arguments);
        command.env("ANTHROPIC_API_KEY", "dummy-value");
        command
    };
    let rules = user.home.join("rules.toml");
    fs::write(
        &rules,
        format!(
            "network.allow = {:?}",
            Vec::from_iter((0..1000).map(|number| format!("host{number}.example")))
        ),
    )?;
    let large = user.home.join("large");
    for directory in 0..300 {
        fs::create_dir_all(large.join(directory.to_string()))?;
        (0..1000).try_for_each(|file| fs::write(large.join(format!("{directory}/{file}")), ""))?;
    }
    output(user.command("sh").current_dir(&large).args(["-ec", "git init; git add .; sync"]))?;
    let mut in_large = user.jail(&["true"]);
    in_large.current_dir(large);
    let commands = [
        bubblewrap(user, &["true"])?,
        user.jail(&["true"]),
        user.jail(&["-p", "claude", "true"]),
        with_key(&["-p", "claude", "true"]),
        user.jail(&["-c", &rules.to_string_lossy(), "true"]),
        in_large,
    ];
    let timings = interleave(ROUNDS, commands)?;
    let titles = [
        "bubblewrap",
        "default policy",
        "claude profile",
        "and a brokered key",
        "1,000 host rules",
        "300,000 files",
    ];
    println!("The same with more");
    for (title, timing) in titles.iter().zip(&timings) {
        println!("  {title:18}  {timing}  ratio {:.2}", timing.median() / timings[0].median());
    }
    Ok(())
}

/// A view like the default jail's. It has no Landlock, seccomp, network or record, as bubblewrap
/// gives none by itself.
fn bubblewrap(user: &User, arguments: &[&str]) -> Result<Command> {
    // A bare name would make Rust fork and search, where ours gets the cheaper posix_spawn.
    let path = env::var_os("PATH").unwrap_or_default();
    let program = env::split_paths(&path).map(|entry| entry.join("bwrap")).find(|at| at.is_file());
    let mut command = user.command(program.ok_or("bwrap is not on PATH; install bubblewrap")?);
    command.args(["--unshare-all", "--die-with-parent", "--new-session"]);
    for system in ["/usr", "/bin", "/sbin", "/lib", "/lib64", "/opt", "/etc", "/sys"] {
        match fs::read_link(system) {
            Ok(target) => command.arg("--symlink").arg(target).arg(system),
            Err(_) => command.args(["--ro-bind-try", system, system]),
        };
    }
    command.args(["--proc", "/proc", "--dev", "/dev"]);
    command.args(["--tmpfs", "/tmp", "--tmpfs", "/var/tmp", "--tmpfs", "/run"]);

    let private_home = user.home.with_file_name("bubblewrap-home");
    fs::create_dir_all(&private_home)?;
    command.arg("--bind").args([&private_home, &user.home]);
    let mut bind = |option, path: PathBuf| {
        command.arg(option).args([&path, &path]);
    };
    for toolchain in TOOLCHAINS {
        bind("--ro-bind", user.home.join(toolchain).join("bin"));
    }
    bind("--ro-bind", user.home.join(".rustup"));
    bind("--bind", user.project.clone());
    bind("--bind", user.project.join(".git"));
    bind("--ro-bind", user.project.join(".git/config"));
    bind("--ro-bind-try", user.project.join(".git/hooks"));
    command.args(["--remount-ro", "/"]).args(arguments);
    Ok(command)
}

fn idle(user: &User) -> Result<()> {
    let mut jail = user.jail(&["cat"]).stdin(Stdio::piped()).stdout(Stdio::piped()).spawn()?;
    // The echo shows that the command runs; the pause lets the supervisor finish its own start.
    jail.stdin.as_mut().ok_or("no stdin")?.write_all(b"\n")?;
    jail.stdout.as_mut().ok_or("no stdout")?.read_exact(&mut [0])?;
    sleep(Duration::from_secs(1));

    let ours = our_processes(jail.id())?;
    let switches = || ours.iter().map(|&pid| context_switches(pid)).sum::<Result<u64>>();
    let before = switches()?;
    sleep(IDLE);
    println!(
        "Idle: {} processes of ours, {} wake-ups in {IDLE:?}",
        ours.len(),
        switches()? - before
    );

    let mut sizes = Vec::new();
    for pid in &ours {
        match user.with_all_rights(|| fs::read_to_string(format!("/proc/{pid}/smaps_rollup")))? {
            Ok(text) => sizes.push(field(&text, "Pss:")?),
            Err(error) if error.kind() == ErrorKind::PermissionDenied => break,
            Err(error) => return Err(error.into()),
        }
    }
    if sizes.len() == ours.len() {
        let total = sizes.iter().sum::<u64>() as f64 / 1024.0;
        println!(
            "  PSS {total:.2} MiB (the aim is at most 6); in KiB, supervisor first: {sizes:?}"
        );
    } else {
        println!("  PSS not measured: only root can read that of an undumpable process");
    }
    // `wait` closes the input, which ends `cat`.
    let status = jail.wait()?;
    if status.success() { Ok(()) } else { Err(format!("the idle jail ended with {status}").into()) }
}

/// The launcher and every process below it, but for `cat`.
fn our_processes(pid: u32) -> Result<Vec<u32>> {
    if fs::read_to_string(format!("/proc/{pid}/comm"))? == "cat\n" {
        return Ok(Vec::new());
    }
    let mut found = vec![pid];
    for children in of_each_thread(pid, "children")? {
        for child in children.split_whitespace() {
            found.extend(our_processes(child.parse()?)?);
        }
    }
    Ok(found)
}

fn context_switches(pid: u32) -> Result<u64> {
    let count = |status: &String| {
        Ok(field(status, "voluntary_ctxt_switches:")?
            + field(status, "nonvoluntary_ctxt_switches:")?)
    };
    of_each_thread(pid, "status")?.iter().map(count).sum()
}

fn of_each_thread(pid: u32, file: &str) -> Result<Vec<String>> {
    let threads = fs::read_dir(format!("/proc/{pid}/task"))?;
    threads.map(|thread| Ok(fs::read_to_string(thread?.path().join(file))?)).collect()
}

/// The number after `name` in one of the kernel's tables.
fn field(table: &str, name: &str) -> Result<u64> {
    let value = table.lines().find_map(|line| line.strip_prefix(name)?.split_whitespace().next());
    Ok(value.ok_or_else(|| format!("the kernel reports no {name}"))?.parse()?)
}
