//! What real work costs in a jail, launch included. It needs root, to show this machine's Rust
//! toolchain and crates to the benchmark's user.

mod common;

use std::path::{Path, PathBuf};
use std::process::{Command, ExitCode};
use std::{env, fs};

use common::{Result, User, conclude, interleave, output};

const BUILD: &str =
    "rm -rf target; CARGO_HOME=$PWD/cargo cargo build --offline --quiet --package toml_edit";
/// The pattern is nowhere, so that every file is read to its end.
const SEARCH: &str = "grep -r no-such-words cargo/registry/src; [ $? = 1 ]";

fn main() -> ExitCode {
    conclude(compare())
}

fn compare() -> Result<()> {
    let toolchain = output(Command::new("rustc").args(["--print", "sysroot"]))?;
    let crates = env::var_os("CARGO_HOME").map(PathBuf::from).ok_or("run it with `cargo bench`")?;
    let read = |name| fs::read_to_string(Path::new(env!("CARGO_MANIFEST_DIR")).join(name));
    let lock = read("Cargo.lock")?;
    let user = User::new()?;
    let toolchain = user.borrow(toolchain.trim().as_ref(), "rust")?;
    // A copy, since some crates are unpacked for their owner alone.
    fs::create_dir(user.project.join("cargo"))?;
    let mut copy = Command::new("sh");
    copy.args(["-ec", r#"cp -r "$0/registry" "$1"; chown -R --reference="$1" "$1"; sync"#]);
    std::os::unix::process::CommandExt::uid(&mut copy, 0);
    user.with_all_rights(|| output(copy.arg(crates).arg(user.project.join("cargo"))))??;
    let manifest = "[package]\nname = 'work'\nedition = '2024'\n[dependencies]\ntoml_edit = '*'\n";
    for (name, content) in [("Cargo.toml", manifest), ("Cargo.lock", &lock), ("src/lib.rs", "")] {
        fs::write(user.project.join(name), content)?;
    }
    let files =
        output(user.command("find").args(["cargo/registry/src", "-type", "f"]))?.lines().count();
    let search = format!("`grep -r` over {files} cached files");
    for (title, script, rounds, aim) in
        [("Building toml_edit", BUILD, 41, 1.02), (&search, SEARCH, 40, 1.10)]
    {
        let mut commands = [user.command("/bin/sh"), user.jail(&["/bin/sh"])];
        for command in &mut commands {
            command
                .args(["-c", script])
                .env("PATH", format!("{}/bin:/usr/bin:/bin", toolchain.display()));
        }
        let [outside, inside] = interleave(rounds, commands)?;
        println!("{title}, {rounds} interleaved runs\n  outside {outside}\n  inside  {inside}");
        println!("  ratio {:.3} (the aim is at most {aim:.2})", inside.median() / outside.median());
    }
    Ok(())
}
