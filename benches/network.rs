//! What the relay costs, beside a direct connection: `cargo bench --bench network`, as root.
//!
//! It runs in a network namespace of its own, and is its own server and client.

mod common;

use std::io::{Read, Write};
use std::net::{TcpListener, TcpStream};
use std::os::unix::process::CommandExt;
use std::process::{Command, ExitCode};
use std::time::Instant;
use std::{env, fs, thread};

use common::{Result, User, conclude, output};

/// Routed to loopback without being one of its addresses, which no jail may reach.
const SERVER: &str = "203.0.113.10:7000";
const ROUNDS: usize = 9;
const BYTES: usize = 2 << 30;
const CONNECTIONS: usize = 2000;

fn main() -> ExitCode {
    let outcome = match env::args().nth(1).as_deref() {
        Some("download") => download(),
        Some("connect") => connect(),
        _ => compare(),
    };
    conclude(outcome)
}

fn compare() -> Result<()> {
    if !nix::unistd::geteuid().is_root() {
        return Err("this benchmark needs root".into());
    }
    let program = fs::read(env::current_exe()?)?;
    let user = User::new()?;
    let route = ["route", "add", "local", "203.0.113.10", "dev", "lo"];
    user.with_all_rights(|| output(Command::new("ip").uid(0).args(route)))??;
    let client = user.project.join("client");
    fs::write(&client, program)?;
    fs::set_permissions(&client, std::os::unix::fs::PermissionsExt::from_mode(0o755))?;
    let listener = TcpListener::bind(SERVER)?;
    thread::spawn(move || listener.incoming().flatten().for_each(|client| drop(serve(client))));
    for (task, unit, aim) in [("download", "MiB/s", "at least 0.6"), ("connect", "µs", "at most 3")]
    {
        let mut figures = [Vec::new(), Vec::new()];
        for _ in 0..ROUNDS {
            figures[0].push(output(user.command(&client).arg(task))?.trim().parse::<f64>()?);
            figures[1].push(
                output(&mut user.jail(&["--allow", SERVER, "./client", task]))?.trim().parse()?,
            );
        }
        let [direct, jailed] =
            figures.map(|mut all| (all.sort_by(f64::total_cmp), all[ROUNDS / 2]).1);
        println!(
            "{task}: direct {direct:.0} {unit}, jailed {jailed:.0} {unit}, ratio {:.2} (the aim is {aim})",
            jailed / direct
        );
    }
    Ok(())
}

fn serve(mut client: TcpStream) -> std::io::Result<()> {
    let mut wish = [0];
    client.read_exact(&mut wish)?;
    if wish == [0] {
        return client.write_all(&wish);
    }
    let block = vec![0; 1 << 20];
    (0..BYTES / block.len()).try_for_each(|_| client.write_all(&block))
}

fn download() -> Result<()> {
    let (mut server, mut block, start) =
        (TcpStream::connect(SERVER)?, vec![0; 1 << 20], Instant::now());
    server.write_all(&[1])?;
    (0..BYTES / block.len()).try_for_each(|_| server.read_exact(&mut block))?;
    println!("{}", (BYTES >> 20) as f64 / start.elapsed().as_secs_f64());
    Ok(())
}

/// Each connection carries a byte there and back.
fn connect() -> Result<()> {
    let start = Instant::now();
    for _ in 0..CONNECTIONS {
        let mut server = TcpStream::connect(SERVER)?;
        server.write_all(&[0])?;
        server.read_exact(&mut [0])?;
    }
    println!("{}", start.elapsed().as_secs_f64() * 1e6 / CONNECTIONS as f64);
    Ok(())
}
