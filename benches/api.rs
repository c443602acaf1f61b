//! What `POST /execute` adds to a direct launch, and whether load loses or leaks anything.

mod common;

use std::io::{BufRead, BufReader, Read, Write};
use std::net::TcpStream;
use std::path::Path;
use std::process::{Child, Stdio};
use std::time::{Duration, Instant};
use std::{fs, thread};

use common::{Result, User, output, take_turns};
use serde_json::{Value, json};

const ROUNDS: usize = 300;
const REQUESTS: usize = 5000;
const AT_A_TIME: usize = 50;

struct Server {
    process: Child,
    address: String,
    token: String,
}

impl Server {
    fn start(user: &User) -> Result<Self> {
        let mut command =
            user.jail(&["api", "http", "--listen=127.0.0.1:0", "--token-file=../token"]);
        command.args(["--rate=100000", &format!("--concurrency={AT_A_TIME}")]);
        let (mut process, mut line) = (command.stderr(Stdio::piped()).spawn()?, String::new());
        BufReader::new(process.stderr.as_mut().ok_or("no stderr")?).read_line(&mut line)?;
        let address = line.trim().split_once("http://").ok_or(line.clone())?.1.into();
        Ok(Self {
            process,
            address,
            token: fs::read_to_string(user.home.join("token"))?.trim().into(),
        })
    }

    /// Has a jail print the number, over a new connection.
    fn echo(&self, number: usize) -> Result<()> {
        let body = json!({ "language": "bash", "code": format!("echo {number}") }).to_string();
        let request = format!(
            "POST /execute HTTP/1.1\r\nHost: bench\r\nX-API-Key: {}\r\nConnection: close\r\nContent-Length: {}\r\n\r\n{body}",
            self.token,
            body.len()
        );
        let (mut stream, mut reply) = (TcpStream::connect(&self.address)?, String::new());
        stream.write_all(request.as_bytes())?;
        stream.read_to_string(&mut reply)?;
        let result: Value = serde_json::from_str(reply.split_once("\r\n\r\n").ok_or("no body")?.1)?;
        if result["output"] == format!("{number}\n") { Ok(()) } else { Err(reply.into()) }
    }

    /// Descriptors, threads, processes and directories, once the last run is tidied up.
    fn holdings(&self, user: &User) -> Result<[usize; 4]> {
        thread::sleep(Duration::from_secs(2));
        let own = Path::new("/proc").join(self.process.id().to_string());
        let state = user.home.join(".local/state");
        let count = |words: &[&str]| -> Result<usize> {
            Ok(output(user.command(words[0]).args(&words[1..]).current_dir(&state))?
                .lines()
                .count())
        };
        let uid = nix::unistd::geteuid().to_string();
        Ok([
            fs::read_dir(own.join("fd"))?.count(),
            fs::read_dir(own.join("task"))?.count(),
            count(&["pgrep", "--euid", &uid, "-x", "agent-sandbox|bash"])?,
            count(&["find", "-type", "d"])?,
        ])
    }
}

impl Drop for Server {
    fn drop(&mut self) {
        self.process.kill().and_then(|()| self.process.wait()).ok();
    }
}

fn main() -> Result<()> {
    let user = User::new()?;
    let server = Server::start(&user)?;
    // Not the user's project, whose git repository would make the direct launch slower.
    let empty = user.home.join("empty");
    fs::create_dir(&empty)?;
    let mut direct = user.jail(&["-p", "strict", "bash", "-c", "echo 1"]);
    direct.current_dir(empty);
    let [direct, served] = take_turns(ROUNDS, |turn| match turn {
        0 => output(&mut direct).map(drop),
        _ => server.echo(1),
    })?;
    println!("`echo 1` in bash under `strict`, {ROUNDS} interleaved runs");
    println!("  direct    {direct}\n  /execute  {served}");
    println!("  added {:.2} ms (the aim is at most 3)", served.median() - direct.median());

    let before = server.holdings(&user)?;
    let (began, server) = (Instant::now(), &server);
    let client = |first| {
        let replies = (first..REQUESTS).step_by(AT_A_TIME).map(|number| server.echo(number));
        replies.filter_map(Result::err).inspect(|error| eprintln!("{error}")).count()
    };
    let lost: usize = thread::scope(|scope| {
        let clients: Vec<_> =
            (0..AT_A_TIME).map(|first| scope.spawn(move || client(first))).collect();
        clients.into_iter().map(|client| client.join().unwrap_or(REQUESTS)).sum()
    });
    let rate = REQUESTS as f64 / began.elapsed().as_secs_f64();
    let after = server.holdings(&user)?;
    println!("{REQUESTS} requests, {AT_A_TIME} at a time: {lost} lost, {rate:.0} a second");
    println!("  descriptors, threads, processes, directories: {before:?} before, {after:?} after");
    if lost == 0 && before == after { Ok(()) } else { Err("something was lost or leaked".into()) }
}
