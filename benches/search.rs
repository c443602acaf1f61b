//! What the search for `.env` files and guarded names adds to a run in a large repository, beside
//! the time of `git status` there.

mod common;

use std::fs;
use std::process::ExitCode;
use std::thread::sleep;
use std::time::{Duration, Instant};

use common::{Result, User, conclude, interleave, output};

const DIRECTORIES: usize = 10_000;
const FILES_IN_EACH: usize = 10;

fn main() -> ExitCode {
    conclude(User::new().and_then(|user| measure(&user)))
}

fn measure(user: &User) -> Result<()> {
    let large = user.home.join("large");
    for number in 0..DIRECTORIES {
        let dir = large.join(format!("p{}/m{}/d{}", number / 400, number / 20 % 20, number % 20));
        fs::create_dir_all(&dir)?;
        (0..FILES_IN_EACH).try_for_each(|file| fs::write(dir.join(format!("f{file}.c")), "x\n"))?;
    }
    fs::write(large.join(".gitignore"), ".env\n*.o\nbuild/\n")?;
    let in_large = |mut command: std::process::Command| {
        command.current_dir(&large);
        command
    };
    let git = |words: &[&str]| {
        let mut command = in_large(user.command("git"));
        command.args(words);
        command
    };
    // git reads again each file that is as new as its index.
    sleep(Duration::from_secs(1));
    for words in [&["init", "-q"][..], &["add", "-A"], &["commit", "-qm", "all"]] {
        output(&mut git(words))?;
    }
    let began = Instant::now();
    output(&mut in_large(user.jail(&["true"])))?;
    println!("The first run, which fills the cache: {:.0?}", began.elapsed());

    // A dry run plans, and so searches once. A whole run searches again at its exit.
    let [status, small_plan, large_plan, small_run, large_run] = interleave(
        30,
        [
            git(&["status", "--porcelain"]),
            user.jail(&["--dry-run", "true"]),
            in_large(user.jail(&["--dry-run", "true"])),
            user.jail(&["true"]),
            in_large(user.jail(&["true"])),
        ],
    )?;
    println!("{} files in {DIRECTORIES} directories", DIRECTORIES * FILES_IN_EACH);
    println!("  git status           {status}");
    for (title, small, large) in
        [("launch", small_plan, large_plan), ("whole run", small_run, large_run)]
    {
        let added = large.median() - small.median();
        println!("  {title:9} (small)    {small}\n  {title:9} (large)    {large}");
        println!("    adds {added:.1} ms, which is {:.2} of git status", added / status.median());
    }
    println!("  The aim for a launch is at most 0.50.");
    Ok(())
}
