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

use common::{Result, User, conclude, interleave, output};

/// Routed to loopback without being one of its addresses, which no jail may reach.
const SERVER: &str = "203.0.113.10:7000";
const ROUNDS: usize = 9;
const BYTES: usize = 2 << 30;
const CONNECTIONS: usize = 2000;

fn main() -> ExitCode {
    let outcome = match env::args().nth(1).as_deref() {
        Some("download") => download(),
        Some("connect") => connect(),
        Some("hold") => hold(),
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
    // In our own namespace. Earlier rounds would otherwise use up the ports to the one server.
    user.with_all_rights(|| fs::write("/proc/sys/net/ipv4/tcp_max_tw_buckets", "0"))??;
    let client = user.project.join("client");
    fs::write(&client, program)?;
    fs::set_permissions(&client, std::os::unix::fs::PermissionsExt::from_mode(0o755))?;
    let listener = TcpListener::bind(SERVER)?;
    thread::spawn(move || {
        let mut held = Vec::new();
        listener.incoming().flatten().for_each(|client| drop(serve(client, &mut held)))
    });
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
    println!("connections open at once");
    for count in ["40", "400", "4000"] {
        let jail = user.jail(&["--allow", SERVER, "./client", "hold", count]);
        let peak = user.peak(&jail)?;
        let [timing] = interleave(5, [jail])?;
        println!("  {count:>6}  {timing}  peak {peak:.1} MiB");
    }
    Ok(())
}

/// The client's first byte asks for an echo (0), a download (1), or an echo and a lasting connection (2).
fn serve(mut client: TcpStream, held: &mut Vec<TcpStream>) -> std::io::Result<()> {
    let mut wish = [0];
    client.read_exact(&mut wish)?;
    if wish != [1] {
        client.write_all(&wish)?;
        if wish == [2] {
            held.push(client)
        } else {
            held.clear()
        }
        return Ok(());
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

fn echo(wish: u8) -> Result<TcpStream> {
    let mut server = TcpStream::connect(SERVER)?;
    server.write_all(&[wish])?;
    server.read_exact(&mut [0])?;
    Ok(server)
}

fn hold() -> Result<()> {
    let count: usize = env::args().nth(2).ok_or("no count")?.parse()?;
    let _held = (0..count).map(|_| echo(2)).collect::<Result<Vec<_>>>()?;
    echo(0).map(drop)
}

fn connect() -> Result<()> {
    let start = Instant::now();
    (0..CONNECTIONS).try_for_each(|_| echo(0).map(drop))?;
    println!("{}", start.elapsed().as_secs_f64() * 1e6 / CONNECTIONS as f64);
    Ok(())
}
