//! What the last release stored and accepted still works. `tests/release` has the fixtures.

use std::collections::BTreeSet;

use serde_json::{Value, json};

use crate::common::{Caller, Need, Outcome, Run, World};
use crate::site::{STATE, Site, assert_mentions};

/// Root in another user's project has state of its own, which the fixtures do not hold.
const OWNER: Need = Need::Callers(&[Caller::Ordinary, Caller::Root]);
/// Slurm is not offered to root.
const USER: Need = Need::Callers(&[Caller::Ordinary]);

crate::cases![
    a_trusted_project_stays_trusted_until_it_is_edited: [OWNER],
    the_private_home_and_an_agents_state_are_kept: [OWNER],
    records_and_a_report_are_read_whole: [OWNER],
    a_moved_file_is_still_where_its_record_says: [OWNER],
    a_killed_runs_check_is_made: [OWNER],
    an_installed_kernel_is_listed_started_and_removed: [OWNER],
    a_queued_job_runs_under_its_policy: [USER],
    a_step_runs_under_its_policy: [USER],
    every_subcommand_and_option_remains: [USER],
    every_configuration_key_profile_and_preset_remains: [USER],
    every_json_field_remains: [USER],
];

const FILES: &str = include_str!("../release/0.1.0/files.json");
const INTERFACE: &str = include_str!("../release/0.1.0/interface.json");
const JOB: &str = include_str!("../release/0.1.0/job");
const STEP: &str = include_str!("../release/0.1.0/step");

fn parse(text: &str) -> Value {
    serde_json::from_str(text).unwrap_or_else(|error| panic!("{error} in:\n{text}"))
}

fn strings(list: &Value) -> Vec<&str> {
    let strings =
        Vec::from_iter(list.as_array().unwrap().iter().map(|item| item.as_str().unwrap()));
    assert!(!strings.is_empty());
    strings
}

/// Puts the release's home and project into the world.
fn restore(world: &World) {
    for entry in parse(FILES).as_array().unwrap() {
        let path = entry["path"].as_str().unwrap();
        if let Some(target) = entry["link"].as_str() {
            world.link(path, target);
            continue;
        } else if let Some(text) = entry["text"].as_str() {
            world.write(path, text);
        } else if let Ok(bytes) = serde_json::from_value::<Vec<u8>>(entry["bytes"].clone()) {
            world.write(path, bytes);
        } else {
            world.mkdir(path);
        }
        world.chmod(path, u32::from_str_radix(entry["mode"].as_str().unwrap(), 8).unwrap());
    }
}

fn a_trusted_project_stays_trusted_until_it_is_edited(world: &mut World) {
    restore(world);
    world.probes(
        "",
        &[("read /mnt/data/open/file", "ok"), ("read /mnt/data/closed/file", "ENOENT")],
    );
    world.write("project/.agent-sandbox.toml", "files.read = [\"/mnt/data\"] # edited\n");
    world.probes("", &[("read /mnt/data/open/file", "ENOENT")]);
}

fn the_private_home_and_an_agents_state_are_kept(world: &mut World) {
    restore(world);
    assert_eq!(world.output("", "cat ~/note"), "kept");
    assert_eq!(world.output("-p claude", "cat ~/.claude/memory"), "remembered");
    let settings = || parse(&world.output("-p claude", "cat ~/.claude/settings.json"));
    assert_eq!(settings()["theme"], "dark");
    // Only the release's manifest tells that the jail has not edited its copy.
    world.write("~/.claude/settings.json", r#"{"theme": "light"}"#);
    assert_eq!(settings()["theme"], "light");
}

/// Asserts that `found` has all of `stored`. It may have gained fields.
#[track_caller]
fn assert_includes(found: &Value, stored: &Value) {
    match (found, stored) {
        (_, Value::Object(fields)) => {
            fields.iter().for_each(|(name, value)| assert_includes(&found[name], value))
        }
        (Value::Array(found), Value::Array(stored)) if found.len() == stored.len() => {
            found.iter().zip(stored).for_each(|(found, stored)| assert_includes(found, stored))
        }
        _ => assert_eq!(found, stored),
    }
}

fn listed_runs(world: &World) -> Vec<Value> {
    serde_json::from_str(&world.launch("jails list --json").run().success()).unwrap()
}

fn records_and_a_report_are_read_whole(world: &mut World) {
    restore(world);
    let runs = listed_runs(world);
    let states = Vec::from_iter(runs.iter().map(|run| &run["state"]));
    assert_eq!(states, ["lost", "ended", "ended", "ended", "ended", "ended"]);
    let report = parse(&world.read("~/report.json"));
    assert_includes(&report, &json!({"status": 3, "refused": [{"host": "other.test"}]}));
    assert_includes(&runs[1], &report);
    for run in &runs {
        let id = run["id"].as_str().unwrap();
        let lines = |text: String| Value::from_iter(text.lines().map(parse));
        assert_includes(
            &lines(world.launch(&format!("jails log --json {id}")).run().success()),
            &lines(world.read(&format!("{STATE}/records/{id}.jsonl"))),
        );
    }
    world.launch("config allow --refused --yes").run().success();
    world.launch("explain --host other.test").run().success();
}

fn a_moved_file_is_still_where_its_record_says(world: &mut World) {
    restore(world);
    let moved = listed_runs(world)[1]["guard"][0].clone();
    world.output("", "true");
    assert_eq!(moved["path"], "/mnt/project/.envrc");
    let read = format!("cat {}", moved["moved_to"].as_str().unwrap());
    assert_eq!(world.outside(&read).run().success(), "moved");
}

fn a_killed_runs_check_is_made(world: &mut World) {
    restore(world);
    let first = world.launch("true").run();
    first.success();
    assert_mentions(&first.stderr, &["killed", "/mnt/project/.envrc"]);
    assert!(!world.exists("project/.envrc") && world.exists("project/.agent-sandbox.toml"));
    let kept = world.outside(&format!("grep -rlx from-killed-run {STATE}")).run().success();
    assert_mentions(&kept, &[".envrc"]);
    assert_eq!(world.launch("true").run().stderr, "");
}

fn an_installed_kernel_is_listed_started_and_removed(world: &mut World) {
    const KERNEL: &str = "~/.local/share/jupyter/kernels/lab-sandboxed";
    restore(world);
    let listing = world.launch("kernels list").run().success();
    assert_mentions(&listing, &["lab-sandboxed", "Lab (sandboxed)", "--read=/mnt/extra"]);

    let connection = json!({
        "ip": "127.0.0.1", "transport": "tcp", "shell_port": 9001, "iopub_port": 9002,
        "stdin_port": 9003, "control_port": 9004, "hb_port": 9005,
    });
    world.write("~/runtime/kernel.json", connection.to_string());
    let script = "echo $FROM_SPEC; cat /mnt/extra/file; probe read $1; probe read /mnt/home/key";
    world.write("project/kernel", script);
    let spec = parse(&world.read(&format!("{KERNEL}/kernel.json")));
    let words = strings(&spec["argv"]).into_iter();
    let words =
        words.map(|word| word.replace("{connection_file}", "/mnt/home/runtime/kernel.json"));
    let output = world.outside("exec \"$@\"").arg("sh").args(words).run().success();
    assert_eq!(output, "set\nextra\nok\nENOENT");

    world.launch("kernels remove lab").run().success();
    assert!(!world.exists(KERNEL));
}

/// Starts a batch script as Slurm does on a node. The job's output is in `project/out`.
fn start_job(world: &World, script: &str) -> Outcome {
    world.write("spool/script", script);
    world.outside("PATH=/usr/bin:/bin SLURM_JOB_ID=$$ exec $JAIL __job /mnt/spool/script").run()
}

/// Starts a step's task as Slurm does on a node.
fn start_step(world: &World, payload: &str) -> Outcome {
    let mut task =
        world.outside("PATH=/usr/bin:/bin SLURM_JOB_ID=$$ SLURM_STEP_ID=0 exec $JAIL __task");
    task.env("AGENT_SANDBOX_PAYLOAD_0", payload.trim()).run()
}

/// The fixtures' job runs `project/work`. This one shows what the payload carried.
const WORK: &str = "printf '<%s>' \"$@\" $GIVEN; echo
    cat /mnt/data/open/file ~/note ~/.claude/memory
    probe read /mnt/data/closed/file; probe read /mnt/home/key
    case $API_KEY in *agentsandbox*) echo placeholder; esac
    for host in api.lab.test a.closed.test; do
        agent-sandbox explain --host $host >/dev/null; echo $?
    done";
const WORK_SHOWS: &str =
    "<one><two words><by-the-job>\nopen\nkept\nremembered\nENOENT\nENOENT\nplaceholder\n0\n1";

fn a_queued_job_runs_under_its_policy(world: &mut World) {
    restore(world);
    world.config("");
    world.write("project/work", WORK);
    start_job(world, JOB).success();
    assert_eq!(world.read("project/out").trim_end(), WORK_SHOWS);
}

fn a_step_runs_under_its_policy(world: &mut World) {
    restore(world);
    world.config("");
    world.write("project/work", WORK);
    assert_eq!(start_step(world, STEP).success(), WORK_SHOWS);
}

#[track_caller]
fn assert_none_missing(what: &str, released: &Value, current: &BTreeSet<String>) {
    let mut missing = strings(released);
    missing.retain(|name| !current.contains(*name));
    assert!(missing.is_empty(), "`{what}` has lost {missing:?}");
}

fn every_subcommand_and_option_remains(world: &mut World) {
    for (command, options) in parse(INTERFACE)["options"].as_object().unwrap() {
        let help = world.launch(&format!("{command} -h")).run().success();
        assert_mentions(&help, &[&format!("Usage: agent-sandbox {command}")]);
        let listed = help
            .lines()
            .flat_map(|line| line.split_whitespace().take_while(|word| word.starts_with('-')));
        let names = listed.map(|word| word.split([',', '[', '=']).next().unwrap().to_owned());
        // A build has this one only if it was asked for.
        let optional = (!cfg!(feature = "postgres")).then(|| "--postgres".to_owned());
        assert_none_missing(command, options, &names.chain(optional).collect());
    }
}

/// Adds each key as `.table.key`, and each word that a key takes as `.table.key=word`.
fn add_config_keys(schema: &Value, node: &Value, path: &str, keys: &mut BTreeSet<String>) {
    if !node.is_object() || node["$ref"] == "#" {
        return;
    }
    let list = |name: &str| node[name].as_array().into_iter().flatten();
    let words = list("enum").chain([&node["const"]]).filter_map(Value::as_str);
    keys.extend(words.map(|word| format!("{path}={word}")));
    for (key, inner) in node["properties"].as_object().into_iter().flatten() {
        keys.insert(format!("{path}.{key}"));
        add_config_keys(schema, inner, &format!("{path}.{key}"), keys);
    }
    add_config_keys(schema, &node["additionalProperties"], &format!("{path}.*"), keys);
    let referred = node["$ref"].as_str().and_then(|pointer| schema.pointer(&pointer[1..]));
    for inner in list("anyOf").chain(list("oneOf")).chain([&node["items"]]).chain(referred) {
        add_config_keys(schema, inner, path, keys);
    }
}

fn every_configuration_key_profile_and_preset_remains(world: &mut World) {
    let (released, mut keys) = (parse(INTERFACE), BTreeSet::new());
    let schema = parse(&world.launch("config schema").run().success());
    add_config_keys(&schema, &schema, "", &mut keys);
    assert_none_missing("config schema", &released["config"], &keys);

    let listing = world.launch("profiles").run().success();
    let names = listing.lines().filter_map(|line| line.split_whitespace().next());
    let names = names.map(String::from).collect();
    assert_none_missing("profiles", &released["profiles"], &names);
    assert_none_missing("profiles", &released["presets"], &names);
}

/// Adds each field as `.object.field` or `.list[].field`.
fn add_fields(value: &Value, path: &str, fields: &mut BTreeSet<String>) {
    for item in value.as_array().into_iter().flatten() {
        add_fields(item, &format!("{path}[]"), fields);
    }
    for (name, inner) in value.as_object().into_iter().flatten() {
        fields.insert(format!("{path}.{name}"));
        add_fields(inner, &format!("{path}.{name}"), fields);
    }
}

fn every_json_field_remains(world: &mut World) {
    restore(world);
    for (script, released) in parse(INTERFACE)["json"].as_object().unwrap() {
        let mut fields = BTreeSet::new();
        add_fields(&parse(&world.outside(script).run().success()), "", &mut fields);
        assert_none_missing(script, released, &fields);
    }
}
