//! Allowed connections and brokered keys, against the test's own servers.
//!
//! Each test's network has no route out. Its "host" finds [`NAMES`] at one address, where the test
//! listens.

use std::io::{self, BufRead, BufReader, Read, Write};
use std::net::TcpStream;
use std::os::fd::OwnedFd;
use std::os::unix::net::UnixStream;
use std::process::Command;
use std::sync::mpsc::{self, Receiver};
use std::thread;
use std::time::Duration;

use serde_json::{Value, json};

use crate::common::{Caller, Need, Run, SERVER_ADDRESS, World, tls, wait_until};
use crate::site::{STATE, Site, assert_mentions, ready};

/// For the tests that take long, and do not depend on the caller.
const ONCE: Need = Need::Callers(&[Caller::Ordinary]);

crate::cases![
    only_an_allowed_host_and_port_is_reached,
    tls_to_an_allowed_host_is_not_opened,
    a_key_reaches_its_server_and_never_the_jail,
    a_key_is_not_sent_to_a_server_that_cannot_prove_its_name,
    an_approval_opens_a_running_jail,
    a_metadata_address_is_not_advised_or_offered,
    closed_connections_make_room_and_a_half_closed_one_stays: [ONCE],
    closed_connections_make_room_while_a_request_is_unanswered: [ONCE],
    closed_connections_make_room_while_their_data_is_unread: [ONCE],
    a_burst_of_closed_connections_is_delivered: [ONCE],
    few_descriptors_leave_a_reserve_and_the_reset_is_named,
    the_limit_on_names_is_said: [ONCE],
    a_refusal_is_offered_though_the_record_is_full: [ONCE],
];

const NAMES: [&str; 2] = ["api.test", "other.test"];
const KEY: &str = "dummy-key-that-only-the-server-may-see";
/// Only a failing test waits this long.
const DEADLINE: Duration = Duration::from_secs(60);

fn name_servers(world: &mut World) {
    let binds = world.name_servers(&NAMES);
    world.settle(&binds);
}

/// Serves each connection in turn, and passes on what `answer` gives for it.
fn serve<T: Send + 'static>(
    world: &World,
    port: u16,
    answer: impl Fn(TcpStream) -> T + Send + 'static,
) -> Receiver<T> {
    let (listener, (sender, receiver)) = (world.server(port), mpsc::channel());
    thread::spawn(move || listener.incoming().try_for_each(|it| sender.send(answer(it.unwrap()))));
    receiver
}

fn read_all(stream: &mut TcpStream) -> String {
    io::read_to_string(stream).unwrap()
}

/// Answers with what it was sent, once that has ended.
fn serve_echo(world: &World, port: u16) -> Receiver<String> {
    serve(world, port, |mut client| {
        let heard = read_all(&mut client);
        client.write_all(heard.as_bytes()).unwrap();
        heard
    })
}

/// Answers one request on each connection, and passes on the request's head. The launcher trusts
/// the certificate through `/mnt/server.pem`.
fn serve_https(world: &World, names: &[&str]) -> Receiver<io::Result<String>> {
    let identity = tls::Identity::new(names);
    world.write("server.pem", &identity.certificate);
    serve(world, 443, move |client| {
        let mut client = identity.accept(client);
        let head = read_head(&mut client)?;
        client.write_all(b"HTTP/1.1 200 OK\r\nContent-Length: 0\r\n\r\n")?;
        client.flush()?;
        // Once we close, the probe prints its own word into the stream. The client ends first.
        client.read_to_end(&mut Vec::new()).ok();
        Ok(head)
    })
}

fn read_head(stream: impl Read) -> io::Result<String> {
    let (mut stream, mut head) = (BufReader::new(stream), String::new());
    while !head.ends_with("\r\n\r\n") && stream.read_line(&mut head)? > 0 {}
    Ok(head)
}

/// Makes an HTTPS request from a jail, with the jail's `$KEY` and trusting what the jail trusts.
/// The probe carries the bytes. Returns the key that the jail has, and the answer's head.
fn request_from_jail(world: &World, options: &str, host: &str) -> (String, String) {
    let (mut ours, theirs) = UnixStream::pair().unwrap();
    ours.set_read_timeout(Some(DEADLINE)).unwrap();
    let script = format!(
        "printf %s \"$KEY\" > key; cat \"$SSL_CERT_FILE\" > trusted.pem; cat /proc/*/environ > seen || true
        echo; exec probe relay {host} 443"
    );
    let mut jail = world.inside(&format!("--read /mnt/server.pem {options}"), &script);
    jail.env("KEY", KEY).env("SSL_CERT_FILE", "/mnt/server.pem");
    jail.stdin(OwnedFd::from(theirs.try_clone().unwrap())).stdout(OwnedFd::from(theirs));
    let jail = thread::spawn(move || jail.run());
    if ours.read_exact(&mut [0]).is_err() {
        panic!("{:?}", jail.join());
    }
    let key = world.read("project/key");
    let mut client = tls::connect(host, &world.read("project/trusted.pem"), &mut ours);
    write!(client, "GET / HTTP/1.1\r\nHost: {host}\r\nAuthorization: Bearer {key}\r\n\r\n")
        .unwrap();
    let answer = read_head(&mut client).unwrap();
    ours.shutdown(std::net::Shutdown::Write).unwrap();
    jail.join().unwrap().success();
    (key, answer)
}

/// As `Site::inside`, with both limits on open files set to `limit`.
fn inside_with_few_files(world: &World, limit: u32, options: &str, script: &str) -> Command {
    let mut jail = world.outside(&format!("ulimit -n {limit}; exec $JAIL {options} sh -ec \"$1\""));
    jail.args(["sh", script]);
    jail
}

/// All of the world's records, as text.
fn records(world: &World) -> String {
    let names = world.tree(&format!("{STATE}/records"));
    names.iter().map(|name| world.read(&format!("{STATE}/records/{name}"))).collect()
}

fn only_an_allowed_host_and_port_is_reached(world: &mut World) {
    name_servers(world);
    let heard = [serve_echo(world, 7000), serve_echo(world, 7001)];
    let script = format!(
        "echo hello | probe relay api.test 7000
        probe relay other.test 7000; probe relay api.test 7001; probe relay {SERVER_ADDRESS} 7000"
    );
    let outcome = world.inside("--allow api.test:7000", &script).run();
    assert_eq!(outcome.success(), "hello\nok\nENOENT\nECONNREFUSED\nECONNREFUSED");
    assert_mentions(&outcome.stderr, &["--allow other.test", "--allow api.test:7001"]);
    assert_eq!(heard[0].recv_timeout(DEADLINE).unwrap(), "hello\n");
    assert!(heard.iter().all(|server| server.try_recv().is_err()));

    let all = format!("--allow api.test:7000,other.test:7000,api.test:7001,{SERVER_ADDRESS}:7000");
    assert_eq!(world.output(&all, &script), "hello\nok\nok\nok\nok");
}

fn tls_to_an_allowed_host_is_not_opened(world: &mut World) {
    name_servers(world);
    let requests = serve_https(world, &NAMES);
    let options = "--secret KEY=api.test --allow other.test";
    let (placeholder, answer) = request_from_jail(world, options, "other.test");
    assert!(answer.starts_with("HTTP/1.1 200"), "{answer}");
    let request = requests.recv_timeout(DEADLINE).unwrap().unwrap();
    assert!(request.contains(&format!("Bearer {placeholder}\r\n")), "{request}");
    assert!(!request.contains(KEY), "{request}");
}

fn a_key_reaches_its_server_and_never_the_jail(world: &mut World) {
    name_servers(world);
    let requests = serve_https(world, &NAMES);
    let (placeholder, answer) = request_from_jail(world, "--secret KEY=api.test", "api.test");
    assert!(answer.starts_with("HTTP/1.1 200"), "{answer}");
    let request = requests.recv_timeout(DEADLINE).unwrap().unwrap();
    assert!(request.contains(&format!("Authorization: Bearer {KEY}\r\n")), "{request}");

    assert!(placeholder.contains("agentsandbox"), "{placeholder}");
    let (seen, record) = (world.read("project/seen"), records(world));
    assert!(seen.contains(&placeholder) && !seen.contains(KEY), "{seen}");
    assert!(record.contains(r#""event":"secret""#) && !record.contains(KEY), "{record}");
}

fn a_key_is_not_sent_to_a_server_that_cannot_prove_its_name(world: &mut World) {
    name_servers(world);
    let requests = serve_https(world, &["other.test"]);
    let (_, answer) = request_from_jail(world, "--secret KEY=api.test", "api.test");
    assert!(answer.starts_with("HTTP/1.1 502"), "{answer}");
    let request = requests.recv_timeout(DEADLINE).unwrap();
    assert_eq!(request.unwrap_or_default(), "");
}

fn an_approval_opens_a_running_jail(world: &mut World) {
    name_servers(world);
    let _heard = serve_echo(world, 7000);
    let attempt = "probe relay api.test 7000 < /dev/null";
    let script =
        format!("{attempt}; probe hold; {attempt}; agent-sandbox explain --host api.test:7000");
    let jail = ready(&mut world.inside("", &script));
    world.launch("jails allow api.test:7000").run().success();
    assert_eq!(
        jail.finish().success().lines().take(5).collect::<Vec<_>>(),
        ["ENOENT", "ready", "ok", "ok", "api.test:7000: allowed (jails allow)"]
    );
    assert_eq!(records(world).matches(r#""event":"approved""#).count(), 1);
}

/// Nothing here connects: the refusals come from a record such as release 0.1.0 wrote.
fn a_metadata_address_is_not_advised_or_offered(world: &mut World) {
    let advice = |host: &str| {
        let verdict = world.launch(&format!("explain --json --host {host}")).run();
        serde_json::from_str::<Value>(&verdict.stdout).unwrap()["option"].clone()
    };
    assert_eq!(advice("api.test"), "--allow api.test");
    let hosts = ["169.254.169.254", "fd00:ec2::254", "metadata.google.internal"];
    for host in hosts {
        assert_eq!(advice(host), Value::Null, "{host}");
    }

    let start = json!({"version": 1, "time": "", "event": "start", "project": "/mnt/project"});
    let refusal = |host: &&str| {
        let line = json!({"version": 1, "time": "", "event": "refused", "host": host, "port": 80,
            "reason": "no rule allows it", "allow": host, "quiet": false});
        format!("{line}\n")
    };
    let refusals: String = hosts.iter().chain(&["api.test"]).map(refusal).collect();
    world.output("", "true");
    world.write(&format!("{STATE}/records/1.jsonl"), format!("{start}\n{refusals}"));
    world.launch("config allow --refused --yes").run().success();
    let saved = world.read("~/.config/agent-sandbox/config.toml");
    assert!(
        saved.contains("api.test") && !hosts.iter().any(|host| saved.contains(host)),
        "{saved}"
    );
}

/// Runs `flood`, whose connections go to servers on ports 80 and 7002 that neither read nor
/// close. Then a healthy server must answer, and so must one that was asked before the flood.
fn assert_room_is_made(world: &mut World, file_limit: Option<u32>, flood: &str) {
    name_servers(world);
    let (_healthy, _silent) = (serve_echo(world, 7000), [world.server(7002), world.server(80)]);
    let slow = serve(world, 7001, |mut client| (read_all(&mut client), client));
    let script = format!(
        "echo question | probe relay api.test 7001 > late & read go
        {flood}
        seq 30000 | probe relay api.test 7000 > echoed; echo done; wait; cat late"
    );
    let options = "--allow api.test:7000,api.test:7001,api.test:7002,api.test";
    let mut jail = match file_limit {
        Some(limit) => inside_with_few_files(world, limit, options, &script).start(),
        None => world.inside(options, &script).start(),
    };
    let (question, mut asker) = slow.recv_timeout(DEADLINE).unwrap();
    assert_eq!(question, "question\n");
    jail.send("go\n");
    let flooded = jail.expect("done\n");
    assert!(flooded.lines().all(|line| line == "ok"), "{flooded}");
    let (echoed, numbers) = (world.read("project/echoed"), (1..=30000).map(|n| format!("{n}\n")));
    assert!(echoed == String::from_iter(numbers) + "ok\n", "{echoed:.99}");

    asker.write_all(b"answer\n").unwrap();
    drop(asker);
    assert!(jail.finish().success().ends_with("done\nanswer\nok"));
}

fn closed_connections_make_room_and_a_half_closed_one_stays(world: &mut World) {
    // The request queues behind the flood, so its refusal shows that all of that was taken in.
    let flood = r"probe abandon-connections api.test 80 4200 ''
        printf 'GET / HTTP/1.0\r\nHost: other.test\r\n\r\n' | probe relay api.test 80 > refusal";
    assert_room_is_made(world, None, flood);
    assert_mentions(&world.read("project/refusal"), &["403 Forbidden"]);
}

fn closed_connections_make_room_while_a_request_is_unanswered(world: &mut World) {
    let request = r"$(printf 'GET / HTTP/1.1\r\nHost: api.test\r\n\r\n\r')";
    let flood = format!("probe abandon-connections api.test 7002 300 \"{request}\"");
    assert_room_is_made(world, Some(256), &flood);
}

fn closed_connections_make_room_while_their_data_is_unread(world: &mut World) {
    assert_room_is_made(world, Some(128), "probe abandon-connections api.test 7002 60");
}

fn a_burst_of_closed_connections_is_delivered(world: &mut World) {
    name_servers(world);
    let heard = serve(world, 7000, |mut client| read_all(&mut client));
    let script = "probe abandon-connections api.test 7000 300 message; probe hold";
    let jail = ready(&mut inside_with_few_files(world, 128, "--allow api.test:7000", script));
    for _ in 0..300 {
        assert_eq!(heard.recv_timeout(DEADLINE).unwrap(), "message");
    }
    assert_eq!(jail.finish().success(), "ok\nready\nok");
}

fn few_descriptors_leave_a_reserve_and_the_reset_is_named(world: &mut World) {
    name_servers(world);
    world.write("project/.git/HEAD", "ref: refs/heads/main\n");
    world.write("project/.git/config", "");
    let _held = serve(world, 7000, |mut client| client.write_all(b"+").map(|()| client));
    let script = "probe hold-connections api.test 7000 200";
    let jail = ready(&mut inside_with_few_files(world, 256, "--allow api.test:7000", script));

    world.launch("jails allow other.test --host-port 7005").run().success();
    world.write("redirect", "/mnt/elsewhere\n");
    std::fs::rename(world.path("redirect"), world.path("project/.git/commondir")).unwrap();
    wait_until("the guard moves the redirect", || !world.exists("project/.git/commondir"));

    let outcome = jail.finish();
    assert_eq!(outcome.success(), "ready\nECONNRESET");
    assert_mentions(&outcome.stderr, &["api.test:7000", "connections at once", "ulimit -Hn"]);
}

/// Runs a script that looks up `thousands` of names, with a deadline for each thousand.
fn look_up(world: &World, options: &str, script: &str, thousands: usize) -> (String, String) {
    let mut jail = world.inside(options, script).start();
    for _ in 0..thousands {
        jail.expect("more\n");
    }
    let outcome = jail.finish();
    (outcome.success().replace("more\n", ""), outcome.stderr)
}

fn the_limit_on_names_is_said(world: &mut World) {
    let script = "probe look-up-names refused.test 20; probe look-up-names a.z.test 65000
        probe look-up-names b.z.test 1; probe look-up-names a.z.test 1";
    let (answers, said) = look_up(world, "--allow '*.z.test'", script, 65);
    assert_eq!(answers, "ENOENT\nok\nENOENT\nok");
    assert_mentions(&said, &["1.b.z.test", "65000 names"]);
}

fn a_refusal_is_offered_though_the_record_is_full(world: &mut World) {
    // Denied names fill the record and its summary, and are not offered themselves.
    let domain = format!("{0}.{0}.{0}.test", "x".repeat(60));
    let script = format!("probe look-up-names {domain} 17000; probe look-up-names wanted.test 1");
    look_up(world, &format!("--deny '*.{domain}'"), &script, 17);
    assert!(records(world).contains(r#""event":"truncated""#));
    let offer = world.launch("config allow --refused").run();
    assert_mentions(&offer.stderr, &["1.wanted.test", "is full"]);
}
