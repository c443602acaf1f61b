//! Whether time and memory grow faster than the work, at ten and a hundred times the usual sizes.

mod common;

use std::fs;
use std::process::{Command, ExitCode};

use common::{Result, User, conclude, interleave, output};

type Load = fn(&User, usize) -> Result<Command>;

const LOADS: [(&str, usize, Load); 8] = [
    ("read grants", 30, |user, count| with_paths(user, "read", "data", count)),
    ("paths hidden in the project", 30, |user, count| {
        with_paths(user, "hide", "project/data", count)
    }),
    ("host rules", 100, |user, count| {
        let hosts = Vec::from_iter((0..count).map(|number| format!("host{number}.example")));
        configured(user, count, format!("network.allow = {hosts:?}"))
    }),
    ("variables", 100, |user, count| {
        let mut command = user.jail(&["true"]);
        command.envs((0..count).map(|number| (format!("NAME_{number}"), "/some/ordinary/value")));
        Ok(command)
    }),
    ("variables, each with a rule", 30, |user, count| {
        let names = Vec::from_iter((0..count).map(|number| format!("NAME_{number}")));
        let mut command = configured(user, count, format!("env.pass = {names:?}"))?;
        command.envs(names.iter().map(|name| (name, "value")));
        Ok(command)
    }),
    ("arguments", 500, |user, count| {
        let mut command = user.jail(&["--quiet", "true"]);
        command.args((0..count).map(|number| format!("src/file-{number}.c")));
        Ok(command)
    }),
    ("records, in a launch", 100, |user, count| with_records(user, count, &["true"])),
    ("records, in `jails list`", 100, |user, count| {
        with_records(user, count, &["jails", "list", "--all"])
    }),
];

fn main() -> ExitCode {
    conclude(User::new().and_then(|user| LOADS.iter().try_for_each(|load| grow(&user, load))))
}

fn grow(user: &User, &(title, usual, load): &(&str, usize, Load)) -> Result<()> {
    let sizes = [usual, 10 * usual, 100 * usual];
    let commands = [load(user, sizes[0])?, load(user, sizes[1])?, load(user, sizes[2])?];
    let peaks = commands.iter().map(|command| user.peak(command)).collect::<Result<Vec<_>>>()?;
    println!("{title}");
    for ((size, timing), peak) in sizes.iter().zip(interleave(15, commands)?).zip(peaks) {
        println!("  {size:6}  {timing}  peak {peak:.1} MiB");
    }
    Ok(())
}

fn configured(user: &User, count: usize, text: String) -> Result<Command> {
    let file = user.home.join(format!("rules-{count}.toml"));
    fs::write(&file, text)?;
    Ok(user.jail(&["--config", &file.to_string_lossy(), "true"]))
}

fn with_paths(user: &User, key: &str, parent: &str, count: usize) -> Result<Command> {
    let paths =
        Vec::from_iter((0..count).map(|number| user.home.join(format!("{parent}/{number}"))));
    paths.iter().try_for_each(fs::create_dir_all)?;
    let mut command = configured(user, count, format!("files.{key} = {paths:?}"))?;
    // Or each size would clear away the mount points of the one before.
    command.env("XDG_STATE_HOME", user.home.join(format!("state-{key}-{count}")));
    Ok(command)
}

fn with_records(user: &User, count: usize, arguments: &[&str]) -> Result<Command> {
    let state = user.home.join(format!("state-{count}"));
    output(user.jail(&["true"]).env("XDG_STATE_HOME", &state))?;
    let records = state.join("agent-sandbox/records");
    let model = fs::read_dir(&records)?.next().ok_or("no record was written")??.path();
    let text = fs::read(&model)?;
    (0..count)
        .try_for_each(|number| fs::write(records.join(format!("copy-{number}.jsonl")), &text))?;
    let mut command = user.jail(arguments);
    command.env("XDG_STATE_HOME", state);
    Ok(command)
}
