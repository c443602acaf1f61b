//! What checkpoints and drafts cost in a large repository, beside `git status` and `cp -a`.
//!
//! `AGENT_SANDBOX_BENCH_FILES` sets the number of files. A tenth of it is measured too, to show how
//! the costs grow.

mod common;

use std::fs::{self, File};
use std::io::Read;
use std::path::Path;
use std::process::{Command, ExitCode, Stdio};
use std::thread::sleep;
use std::time::{Duration, Instant};

use common::{Result, User, conclude, interleave, output};

const FILES: usize = 100_000;
const FILES_IN_EACH: usize = 10;
const FILE_SIZE: usize = 10_000;
const COLD_ROUNDS: usize = 3;

fn main() -> ExitCode {
    conclude(User::new().and_then(|user| measure(&user)))
}

fn measure(user: &User) -> Result<()> {
    let files =
        std::env::var("AGENT_SANDBOX_BENCH_FILES").map_or(Ok(FILES), |text| text.parse())?;
    let tenth = measure_project(user, files / 10)?;
    let whole = measure_project(user, files)?;
    println!("Ten times the files (the aim is at most 10):");
    for (index, title) in ["warm", "first", "draft"].into_iter().enumerate() {
        println!("  {title:6} costs {:.1} times as much", whole[index] / tenth[index]);
    }
    Ok(())
}

/// Returns the milliseconds of a warm checkpoint with its exit, of the first one, and of a draft's start.
fn measure_project(user: &User, files: usize) -> Result<[f64; 3]> {
    let project = user.home.join("large");
    let inside = |mut command: Command| {
        command.current_dir(&project);
        command
    };
    let jail = |words: &[&str]| inside(user.jail(words));
    let sh = |script: &str| {
        let mut command = inside(user.command("sh"));
        command.args(["-ec", script]);
        command
    };
    fill(&project, files)?;
    // git reads again each file that is as new as its index. A clone has its objects in a pack.
    sleep(Duration::from_secs(1));
    output(&mut sh("git init -q; git config gc.auto 0; git config core.compression 0
        git add -A; git commit -qm all; git repack -adq --window=0"))?;
    output(&mut jail(&["true"]))?;
    println!("{files} files of {FILE_SIZE} bytes, and as much again in git's pack");

    let forget = "rm -rf ../copy ~/.local/state/agent-sandbox/changes";
    let discard = || output(&mut jail(&["changes", "discard", "bench", "--yes"]));
    let mut samples = [const { Vec::new() }; 3];
    for _ in 0..COLD_ROUNDS {
        for (samples, mut command) in
            samples.iter_mut().zip([sh("cp -a . ../copy"), jail(&["--checkpoint", "true"])])
        {
            output(&mut sh(&format!("{forget}; sync")))?;
            let began = Instant::now();
            output(&mut command)?;
            samples.push(began.elapsed().as_secs_f64() * 1e3);
        }
        output(&mut sh(&format!("{forget}; sync")))?;
        samples[2].push(until_first_output(jail(&[
            "-q",
            "--draft=bench",
            "sh",
            "-c",
            "echo; touch new",
        ]))?);
        discard()?;
    }
    let [copy, first, draft] = samples.map(median);
    // A draft borrows git's objects.
    let rest = "mv .git/objects ../objects; rm -rf ../copy; sync";
    let mut samples = Vec::new();
    for _ in 0..COLD_ROUNDS {
        output(&mut sh(rest))?;
        let began = Instant::now();
        output(&mut sh("cp -a . ../copy"))?;
        samples.push(began.elapsed().as_secs_f64() * 1e3);
        output(&mut sh(&format!("mv ../objects .git; {forget}")))?;
    }
    let copy_of_draft = median(samples);
    let peak = user.peak(&user.jail(&["--project-dir", "../large", "--checkpoint", "true"]))?;
    println!("  cp -a                    {copy:8.0} ms");
    println!(
        "  first checkpoint's run   {first:8.0} ms, {:.2} of that (aim: 1), in {peak:.0} MiB (aim: 100)",
        first / copy
    );
    println!("  cp -a less git's objects {copy_of_draft:8.0} ms");
    println!(
        "  a new draft's start      {draft:8.0} ms, {:.2} of that (aim: 1.5)",
        draft / copy_of_draft
    );

    let edit = ["sh", "-c", "echo more >> p0/m0/d0/f0.c"];
    let [status, without, with, edit_without, edit_with] = interleave(
        15,
        [
            sh("exec git status --porcelain"),
            jail(&["true"]),
            jail(&["--checkpoint", "true"]),
            jail(&edit),
            jail(&[&["--checkpoint"][..], &edit].concat()),
        ],
    )?;
    println!("  git status               {status}\n  run without checkpoints  {without}");
    let warm = with.median() - without.median();
    for (title, added) in
        [("changes nothing", warm), ("edits a file", edit_with.median() - edit_without.median())]
    {
        let ratio = added / status.median();
        println!(
            "  warm, in a run that {title}: adds {added:.0} ms, {ratio:.2} of git status (aim: 3)"
        );
    }
    output(&mut sh(forget))?;
    output(&mut jail(&["true"]))?;
    if user.home.join(".local/state/agent-sandbox/changes").exists() {
        return Err("a run without checkpoints made a store".into());
    }
    println!("  A run without checkpoints makes no store. `launch` has its time.");
    fs::remove_dir_all(&project)?;
    Ok([warm, first, draft])
}

/// The milliseconds until a command prints something. It is then run to its end.
fn until_first_output(mut command: Command) -> Result<f64> {
    let began = Instant::now();
    let mut child = command.stdout(Stdio::piped()).spawn()?;
    let read = child.stdout.as_mut().map(|stdout| stdout.read_exact(&mut [0]));
    let elapsed = began.elapsed();
    child.wait()?;
    read.transpose()?;
    Ok(elapsed.as_secs_f64() * 1e3)
}

fn median(mut samples: Vec<f64>) -> f64 {
    samples.sort_by(f64::total_cmp);
    samples[samples.len() / 2]
}

/// No two files are alike, so the store saves nothing by sharing.
fn fill(project: &Path, files: usize) -> Result<()> {
    let (mut noise, mut content) = (File::open("/dev/urandom")?, vec![0; FILE_SIZE]);
    for number in 0..files / FILES_IN_EACH {
        let dir = project.join(format!("p{}/m{}/d{}", number / 400, number / 20 % 20, number % 20));
        fs::create_dir_all(&dir)?;
        for file in 0..FILES_IN_EACH {
            noise.read_exact(&mut content)?;
            fs::write(dir.join(format!("f{file}.c")), &content)?;
        }
    }
    Ok(fs::write(project.join(".gitignore"), ".env\n*.o\nbuild/\n")?)
}
