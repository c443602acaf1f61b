//! What the last release stored and accepted still works. `tests/release` has the fixtures.

use std::collections::BTreeSet;

use base64::{Engine, prelude::BASE64_STANDARD};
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
    a_job_leaves_guarded_files_to_a_run_on_a_terminal: [USER],
    a_queued_job_runs_under_its_policy: [USER],
    a_step_runs_under_its_policy: [USER],
    a_payload_that_is_not_understood_is_refused: [USER],
    a_new_payload_carries_patterns_in_a_version_that_the_release_refuses: [USER],
    no_secret_is_in_a_payload: [USER],
    a_slurm_command_that_a_jail_could_rewrite_is_never_run: [USER],
    the_nodes_rules_on_files_variables_and_hosts_apply_on_top: [USER],
    the_nodes_ceilings_tighten_a_jobs_defaults: [USER],
    the_nodes_ceilings_refuse_what_the_user_asked_for: [USER],
    the_sites_rules_at_submission_still_hold_on_a_laxer_node: [USER],
    a_job_may_have_the_hosts_network_where_only_jobs_may: [USER],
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

fn a_job_leaves_guarded_files_to_a_run_on_a_terminal(world: &mut World) {
    restore(world);
    world.config("");
    world.output("", "true");
    world.write("project/work", "echo from-the-job >.mcp.json");
    let outcome = start_job(world, JOB);
    let log = outcome.stderr + &world.read("project/out");
    assert_mentions(&log, &[".mcp.json appeared during a job"]);
    assert_mentions(&world.launch("true").run().stderr, &[".mcp.json appeared during a job"]);
    assert!(world.exists("project/.mcp.json"));

    let mut terminal = crate::common::Terminal::open(world);
    terminal.enter("cd /mnt/project; HOME=/mnt/home agent-sandbox true");
    terminal.expect("+from-the-job");
    terminal.expect("[y/N]");
    terminal.press("\r");
    terminal.prompt();
    assert!(!world.exists("project/.mcp.json"));
}

fn a_step_runs_under_its_policy(world: &mut World) {
    restore(world);
    world.config("");
    world.write("project/work", WORK);
    assert_eq!(start_step(world, STEP).success(), WORK_SHOWS);
}

fn payload_of(script: &str) -> Value {
    serde_json::from_slice(&BASE64_STANDARD.decode(script.lines().nth(1).unwrap()).unwrap())
        .unwrap()
}

fn script_of(payload: &Value) -> String {
    format!(
        "#!/mnt/launcher/agent-sandbox __job\n{}\n",
        BASE64_STANDARD.encode(payload.to_string())
    )
}

fn a_payload_that_is_not_understood_is_refused(world: &mut World) {
    restore(world);
    world.write("project/work", "touch ran");
    let changed = |pointer: &str, field: &str, value: Value| {
        let mut payload = payload_of(JOB);
        payload.pointer_mut(pointer).unwrap()[field] = value;
        script_of(&payload)
    };
    for (script, words) in [
        (changed("/pin/policy", "stricter", true.into()), ["stricter", "upgrade"]),
        (changed("/pin/policy/files/0", "access", "append".into()), ["append", "upgrade"]),
        (changed("", "version", 99.into()), ["newer", "upgrade"]),
        (JOB[..JOB.len() / 2].into(), ["damaged", "submit"]),
    ] {
        assert_mentions(&start_job(world, &script).refusal(125), &words);
        assert!(!world.exists("project/ran"));
    }
    start_job(world, &script_of(&payload_of(JOB))).success();
    assert!(world.exists("project/ran"));
}

/// Has the current binary submit `project/job`. The stand-in for `sbatch` prints the script.
fn submit(world: &World, variables: &str, options: &str) -> Outcome {
    world.script("tools/bin/sbatch", "cat");
    world.outside(&format!("{variables} $JAIL {options} sbatch -o out job")).run()
}

fn a_new_payload_carries_patterns_in_a_version_that_the_release_refuses(world: &mut World) {
    restore(world);
    world.config("files.hide = ['/mnt/data/*/file']");
    let script = submit(world, "", "-p claude").success();
    assert_eq!(payload_of(&script)["version"], 2);
    world.write("data/later/file", "");
    world.write("data/later/other", "");
    world
        .write("project/work", "probe read /mnt/data/later/file; probe read /mnt/data/later/other");
    start_job(world, &script).success();
    assert_eq!(world.read("project/out"), "ENOENT\nok\n");
}

fn no_secret_is_in_a_payload(world: &mut World) {
    restore(world);
    world.write("~/key", "canary-from-file");
    world.config(
        "secrets.FROM_FILE = { hosts = 'a.test', file = '~/key' }
        secrets.INLINE = { hosts = 'a.test', command = 'echo canary-in-command' }
        env.set.SET_TOKEN = 'canary-set'
        git.settings = [['http.extraHeader', 'Authorization: Bearer canary-git'], ['a.b', 'plain']]",
    );
    let variables = "BROKERED=canary-brokered PASSED_TOKEN=canary-passed DROPPED_TOKEN=canary-dropped \
        HEADER='X: canary-passed' XDG_COPY=canary-brokered HTTPS_PROXY=http://me:canary@127.0.0.1:9 \
        SBATCH_EXPORT=ALL,COPY=canary-passed PLAIN=ordinary";
    let submitted = submit(world, variables, "--secret BROKERED=a.test -e PASSED_TOKEN");
    let payload = payload_of(&submitted.success()).to_string();
    assert_mentions(&payload, &["FROM_FILE", "ordinary", "plain"]);
    let leaks = Vec::from_iter(payload.split('"').filter(|text| text.contains("canary")));
    assert!(leaks.is_empty(), "{leaks:?}");
    let withheld = ["PASSED_TOKEN", "HEADER", "secrets.INLINE.command", "git.settings"];
    assert_mentions(&submitted.stderr, &withheld);
}

fn a_slurm_command_that_a_jail_could_rewrite_is_never_run(world: &mut World) {
    world.script("tools/bin/sbatch", "cat");
    world.script("tools/bin/sinfo", "echo ran");
    assert_eq!(world.output("", "sinfo"), "ran");
    std::fs::remove_file(world.path("tools/bin/sinfo")).unwrap();
    world.script("project/sinfo", "echo ran");
    world.link("tools/bin/sinfo", "/mnt/project/sinfo");
    let client = "/run/agent-sandbox/bin/sinfo";
    assert_mentions(&world.launch(client).run().refusal(1), &["slurm.enabled"]);
    world.config("slurm.enabled = true");
    assert_mentions(&world.launch(client).run().refusal(125), &["a jail could have written"]);
}

/// Restores the fixtures in a world whose `/etc` is the test's own.
fn restore_with_site(world: &mut World) {
    restore(world);
    let (uid, gid) = world.caller_ids();
    world.write("etc/passwd", format!("ada:x:{uid}:{gid}::/mnt/home:/bin/sh\n"));
    world.settle(&[("etc", "/etc")]);
}

fn enforce(world: &World, table: &str) {
    world.write("etc/agent-sandbox/config.toml", format!("[enforce]\n{table}"));
}

/// What `project/work` prints in this job, and in a step with the same payload.
#[track_caller]
fn output_on_node(world: &World, script: &str, work: &str) -> String {
    world.write("project/work", work);
    start_job(world, script).success();
    let mut payload = payload_of(script);
    payload["work"]["script"].take();
    payload["work"]["output"].take();
    let of_step = start_step(world, &BASE64_STANDARD.encode(payload.to_string())).success();
    assert_eq!(world.read("project/out").trim_end(), of_step);
    of_step
}

fn the_nodes_rules_on_files_variables_and_hosts_apply_on_top(world: &mut World) {
    restore_with_site(world);
    world.write("project/Makefile", "");
    let work = "probe read /mnt/data/open/file; cat site.pem 2>/dev/null; probe write Makefile
        echo ${GIVEN:-blocked} $(test -n \"$API_KEY\" && echo brokered)
        for host in api.lab.test api.anthropic.com; do
            agent-sandbox explain --host $host >/dev/null; echo $?
        done";
    world.write("project/site.pem", "key\n");
    assert_eq!(output_on_node(world, JOB, work), "ok\nkey\nok\nby-the-job brokered\n0\n0");
    enforce(
        world,
        "hide = ['/mnt/data/open', '*.pem']
        protect = ['/mnt/project/Makefile']
        block = ['GIV*', 'API_KEY']
        deny = ['@lab', '@anthropic']
        [presets]
        lab = ['*.lab.test']",
    );
    assert_eq!(output_on_node(world, JOB, work), "ENOENT\nEROFS\nblocked\n1\n1");
}

fn the_nodes_ceilings_tighten_a_jobs_defaults(world: &mut World) {
    restore_with_site(world);
    enforce(world, "network = 'allowlist'");
    let script = submit(world, "", "--allow other.test").success();
    let work = "agent-sandbox explain --host other.test >/dev/null; echo $?
        head -c 2M /dev/zero >/tmp/large 2>/dev/null; echo $?; rm /tmp/large";
    assert_eq!(output_on_node(world, &script, work), "0\n0");
    enforce(world, "network = 'none'\nlimits.tmp = '1M'");
    assert_eq!(output_on_node(world, &script, work), "1\n1");

    // What the job submits in its turn is under the node's rules too, each of them once.
    enforce(world, "slurm_scope = 'jail'\nhide = ['/mnt/extra']");
    let mut script = script;
    for _ in 0..2 {
        world.write("project/work", "sbatch -o out job");
        start_job(world, &script).success();
        script = world.read("project/out");
        let policy = &payload_of(&script)["pin"]["policy"];
        assert_eq!(policy["slurm"]["scope"]["value"], "jail");
        assert_eq!(policy["files"].to_string().matches("/mnt/extra").count(), 1);
    }
}

fn the_nodes_ceilings_refuse_what_the_user_asked_for(world: &mut World) {
    restore_with_site(world);
    world.write("project/work", "touch ran");
    let _server = world.listen("/mnt/extra/socket");
    for (config, options, table, word) in [
        ("", "--nested", "nested = false", "nested"),
        ("", "--learn", "learn = false", "learning"),
        ("", "--network host", "network = 'allowlist'", "network.mode"),
        ("", "--network host", "deny = ['a.test']", "network.mode"),
        ("slurm.job_network = 'host'", "", "job_network = 'inherit'", "job_network"),
        ("slurm.job_network = 'host'", "", "network = 'allowlist'", "job_network"),
        ("slurm.scope = 'user'", "", "slurm_scope = 'project'", "slurm.scope"),
        ("", "--backend namespaces", "backend = 'landlock'", "backend"),
        ("", "--socket /mnt/extra/socket", "sockets = []", "/mnt/extra/socket"),
        ("", "--device /dev/full", "deny_devices = ['/dev/ful*']", "/dev/full"),
        ("", "", "project_parents = ['/mnt/data']", "cannot be the project"),
        ("", "", "hid = []", "unknown key"),
    ] {
        world.config(config);
        enforce(world, "");
        let script = submit(world, "", options).success();
        start_job(world, &script).success();
        std::fs::remove_file(world.path("project/ran")).unwrap();
        enforce(world, table);
        let message = start_job(world, &script).refusal(125);
        assert_mentions(&message, &[word, "/etc/agent-sandbox/config.toml:2"]);
        assert!(!world.exists("project/ran"), "{table}");
    }
}

fn the_sites_rules_at_submission_still_hold_on_a_laxer_node(world: &mut World) {
    restore_with_site(world);
    enforce(world, "hide = ['/mnt/data/open']\ndeny_devices = ['/dev/a']\nrequire = ['seccomp']");
    let script = submit(world, "", "").success();
    enforce(world, "deny_devices = ['/dev/b']\nrequire = ['namespaces']");
    assert_eq!(output_on_node(world, &script, "probe read /mnt/data/open/file"), "ENOENT");
    world.write("project/work", "sbatch job");
    start_job(world, &script).success();
    let site = payload_of(&world.read("project/out"))["pin"]["policy"]["site"].to_string();
    assert_mentions(&site, &["/dev/a", "/dev/b", "seccomp", "namespaces"]);
}

fn a_job_may_have_the_hosts_network_where_only_jobs_may(world: &mut World) {
    restore_with_site(world);
    enforce(world, "network = 'allowlist'\njob_network = 'host'");
    world.config("network.mode = 'allowlist'\nslurm.job_network = 'host'");
    let hosts = world.outside("readlink /proc/self/ns/net").run().success();
    let mut script = submit(world, "", "").success();
    // The second job is submitted by the first, whose own mode is `host`.
    for _ in 0..2 {
        world.write("project/work", "readlink /proc/self/ns/net >network; sbatch -o out job");
        start_job(world, &script).success();
        assert_eq!(world.read("project/network").trim_end(), hosts);
        script = world.read("project/out");
    }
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
