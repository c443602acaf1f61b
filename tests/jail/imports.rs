//! What jails can do after `config import`, with files shaped like those that people keep.

use crate::common::{Run, World};
use crate::site::{Site, assert_mentions};

crate::cases![
    no_real_key_is_passed,
    no_credential_or_login_is_granted,
    restrictions_hold_and_break_no_project,
    no_grant_lifts_a_restriction_of_the_same_file,
    no_grant_lifts_a_pattern_of_the_same_file,
    a_setting_that_the_shell_exports_too_is_kept,
    a_mount_is_writable_only_if_nothing_says_otherwise,
    a_scripts_conditions_see_the_host_and_change_nothing,
    a_block_that_did_not_run_is_named,
    a_block_of_all_keys_leaves_an_allowed_one_brokered,
    what_a_launch_would_refuse_is_left_out,
    denials_hold_in_the_other_tools_spellings,
    what_widens_every_jail_is_named,
    a_file_of_another_kind_is_refused,
];

const KEY: &str = "sk-ant-api03-0123456789abcdefghijklmnopqrstuvwxyz";

/// Saves the file's conversion as the user's configuration, and returns what was said of it.
fn import(world: &World, name: &str, text: &str) -> String {
    world.write(&format!("~/{name}"), text);
    let mut command = world.launch(&format!("config import --save ~/{name}"));
    let outcome = command.env("LAB_TOKEN", "lab-secret").run();
    outcome.success();
    outcome.stderr
}

/// Makes a file that only a mount can keep a jail from writing.
fn write_for_all(world: &World, path: &str) {
    world.write(path, "");
    world.chmod(path, 0o666);
}

fn no_real_key_is_passed(world: &mut World) {
    let names =
        "[ANTHROPIC_API_KEY, 'ANTHROPIC_*', 'LAB_*', {name: DB_PASSWORD}, '*', {name: COLOUR}]";
    let said = import(world, "Agentfile", &format!("agent: {{env_passthrough: {names}}}"));
    assert_mentions(
        &said,
        &["ANTHROPIC_API_KEY anyway", "$LAB_TOKEN looks secret", "$DB_PASSWORD"],
    );
    let mut jail = world.inside("-p anthropic", "env");
    let variables =
        [("ANTHROPIC_API_KEY", KEY), ("LAB_TOKEN", KEY), ("DB_PASSWORD", KEY), ("COLOUR", "red")];
    let inside = jail.envs(variables).run().success();
    assert_mentions(&inside, &["ANTHROPIC_API_KEY=", "COLOUR=red"]);
    assert!(!inside.contains(KEY), "{inside}");
}

fn no_credential_or_login_is_granted(world: &mut World) {
    for file in ["~/dotfiles/claude/.credentials.json", "~/.aws/credentials", "~/data/file"] {
        write_for_all(world, file);
    }
    world.link("~/.claude", "dotfiles/claude");
    let settings = r#"{"filesystem": {"allowWrite": ["~/.claude", "/mnt/home/dotfiles/claude/", "~/data"],
        "allowRead": ["~/.aws/credentials"]}}"#;
    let said = import(world, ".srt-settings.json", settings);
    assert_mentions(&said, &["~/.claude: it can hold credentials", "~/.aws/credentials: it can"]);
    world.probes(
        "",
        &[
            ("read ~/.claude/.credentials.json", "ENOENT"),
            ("read ~/dotfiles/claude/.credentials.json", "ENOENT"),
            ("read ~/.aws/credentials", "ENOENT"),
            ("write ~/data/file", "ok"),
        ],
    );
}

fn restrictions_hold_and_break_no_project(world: &mut World) {
    let settings = r#"{"filesystem": {"denyRead": ["~", "*.pem", "**/*.tfstate", "~/later", "dump.sql"],
        "denyWrite": [".env", "Makefile", "/Users/*/.*"], "allowWrite": [".", "src/", ".vscode"]}}"#;
    import(world, ".srt-settings.json", settings);
    let empty = world.launch("true").run();
    assert_eq!((empty.success().as_str(), empty.stderr.as_str()), ("", ""));

    for file in ["keys/site.pem", "infra/main.tfstate", "dump.sql", "Makefile", "notes"] {
        world.write(&format!("project/{file}"), "content\n");
    }
    world.write("project/.vscode/tasks.json", "{}");
    world.write("~/later", "");
    assert_eq!(world.output("", "cat keys/site.pem infra/main.tfstate dump.sql notes"), "content");
    world.probes(
        "--read ~",
        &[
            ("write Makefile", "EROFS"),
            ("write .vscode/tasks.json", "EROFS"),
            ("write notes", "ok"),
            ("read ~/later", "ENOENT"),
        ],
    );
}

fn no_grant_lifts_a_restriction_of_the_same_file(world: &mut World) {
    for file in ["~/vault/open/file", "~/vault/inner/file", "~/fixed/inner/file"] {
        write_for_all(world, file);
    }
    let settings = r#"{"filesystem": {"allowWrite": ["~/vault/inner", "~/fixed/inner"],
        "allowRead": ["~/vault/open", "~/fixed"], "denyRead": ["~/vault"], "denyWrite": ["~/fixed"]},
        "network": {"allowedDomains": ["api.bad.test", "good.test"], "deniedDomains": ["*.bad.test"]}}"#;
    let said = import(world, ".srt-settings.json", settings);
    assert_mentions(&said, &["~/fixed/inner: the same file", "api.bad.test: the same file denies"]);
    world.probes(
        "",
        &[
            ("read ~/vault/open/file", "ok"),
            ("read ~/vault/inner/file", "ENOENT"),
            ("write ~/fixed/inner/file", "EROFS"),
        ],
    );
    world.launch("explain --host good.test").run().success();
    world.outside("! $JAIL explain --host api.bad.test").run().success();
}

fn no_grant_lifts_a_pattern_of_the_same_file(world: &mut World) {
    for file in ["~/fixed/inner/file", "~/work/file"] {
        write_for_all(world, file);
    }
    let settings = r#"{"filesystem": {"allowWrite": ["~/fixed/inner", "~/work"],
        "allowRead": ["~/fixed"], "denyWrite": ["~/fixed/**", "~/work/*.lock"]}}"#;
    import(world, ".srt-settings.json", settings);
    world.probes("", &[("write ~/fixed/inner/file", "EROFS"), ("write ~/work/file", "ok")]);
}

fn a_setting_that_the_shell_exports_too_is_kept(world: &mut World) {
    world.write("~/sandbox.conf", "NETWORK_FILTER_MODE=isolated\n");
    let mut command = world.launch("config import ~/sandbox.conf");
    let printed = command.env("NETWORK_FILTER_MODE", "isolated").run().success();
    assert_mentions(&printed, &["mode = \"none\""]);
}

fn a_mount_is_writable_only_if_nothing_says_otherwise(world: &mut World) {
    let switches = ["readonly: false", "read_only: true", "readonly: 'yes'", "mode: ro"];
    let mut text = "mounts:\n".to_owned();
    for (index, switch) in switches.iter().enumerate() {
        write_for_all(world, &format!("~/data{index}/file"));
        text +=
            &format!("- {{source: $HOME/data{index}, target: /home/agent/in{index}, {switch}}}\n");
    }
    assert_mentions(&import(world, "Agentfile", &text), &["read-only, as `mode: \"ro\"`"]);
    world.probes(
        "",
        &[
            ("write ~/in0/file", "ok"),
            ("write ~/in1/file", "EROFS"),
            ("write ~/in2/file", "EROFS"),
            ("write ~/in3/file", "EROFS"),
        ],
    );
}

fn a_scripts_conditions_see_the_host_and_change_nothing(world: &mut World) {
    for file in ["lab/open/file", "lab/clinical/file", "lab/a/raw/file", "~/more/file"] {
        write_for_all(world, file);
    }
    world.write("~/more.sh", "READONLY_MOUNTS+=(~/more)\n");
    let script = "READONLY_MOUNTS=(/mnt/lab)\nsource ~/more.sh\ntouch /mnt/lab/ran ~/ran\n\
        if [ -d /mnt/lab/clinical ]; then\n  EXTRA_BLOCKED_PATHS+=(\n /mnt/lab/clinical\n )\nfi\n\
        for raw in /mnt/lab/*/raw; do [[ -d $raw ]] && EXTRA_BLOCKED_PATHS+=(\"$raw\"); done\n";
    let said = import(world, "sandbox.conf", script);
    assert!(
        !said.contains("NOT in force") && !world.exists("lab/ran") && !world.exists("~/ran"),
        "{said}"
    );
    world.probes(
        "",
        &[
            ("read /mnt/lab/open/file", "ok"),
            ("read ~/more/file", "ok"),
            ("read /mnt/lab/clinical/file", "ENOENT"),
            ("read /mnt/lab/a/raw/file", "ENOENT"),
        ],
    );
}

fn a_block_that_did_not_run_is_named(world: &mut World) {
    let script = "EXTRA_BLOCKED_PATHS=()\n# BLOCKED_ENV_VARS=(A)\nsource /mnt/missing.sh\n\
        [ -d /on/another/node ] && EXTRA_BLOCKED_PATHS+=(/on/another/node)\n";
    let said = import(world, "sandbox.conf", script);
    assert_mentions(&said, &["EXTRA_BLOCKED_PATHS is set under a condition", "/mnt/missing.sh"]);
    assert!(!said.contains("BLOCKED_ENV_VARS"), "{said}");

    world
        .write("~/early.conf", "READONLY_MOUNTS=(/mnt)\nexit 0\nEXTRA_BLOCKED_PATHS=(/mnt/home)\n");
    assert_mentions(
        &world.launch("config import ~/early.conf").run().refusal(125),
        &["exits before"],
    );
}

fn a_block_of_all_keys_leaves_an_allowed_one_brokered(world: &mut World) {
    let script =
        "BLOCKED_ENV_PATTERNS=('*_API_KEY' 'CI_*')\nALLOWED_ENV_VARS=(ANTHROPIC_API_KEY)\n";
    import(world, "sandbox.conf", script);
    let mut jail = world.inside("-p anthropic", "echo $ANTHROPIC_API_KEY/$OTHER_API_KEY/$CI_JOB");
    let inside = jail
        .envs([("ANTHROPIC_API_KEY", KEY), ("OTHER_API_KEY", "other-key"), ("CI_JOB", "7")])
        .run()
        .success();
    assert!(
        inside.starts_with("sk-ant-") && inside.ends_with("//") && !inside.contains(KEY),
        "{inside}"
    );
}

fn what_a_launch_would_refuse_is_left_out(world: &mut World) {
    let _engine = world.listen("/mnt/home/docker.sock");
    let settings = r#"{"filesystem": {"allowWrite": ["/dev/null", "/", "../other", "/tmp/**/*"], "denyRead": ["[z"]},
        "network": {"allowUnixSockets": ["~/docker.sock"]}}"#;
    let said = import(world, ".srt-settings.json", settings);
    assert_mentions(
        &said,
        &[
            "is a device",
            "whole file system",
            "../other",
            "voids the jail",
            "[z: it is NOT in force",
        ],
    );
    world.probes("", &[("connect ~/docker.sock", "ENOENT")]);
}

fn denials_hold_in_the_other_tools_spellings(world: &mut World) {
    let script = "NETWORK_FILTER_MODE=filtered\nNETWORK_BLOCKLIST=(chat.test/api/hooks '[::]/0:80' 'a.*.test')\n";
    assert_mentions(
        &import(world, "sandbox.conf", script),
        &["whole host", "a.*.test: it is NOT in force"],
    );
    let script = "for host in chat.test open.test:80 open.test; do $JAIL explain --host $host >&2; echo $?; done";
    assert_eq!(world.outside(script).run().success(), "1\n1\n0");
}

fn what_widens_every_jail_is_named(world: &mut World) {
    world.mkdir("~/.cache");
    let said = import(world, "sandbox.conf", "HOME_WRITABLE=(.cache)\nNETWORK_FILTER_MODE=open\n");
    let (_, widening) = said.split_once("more than the default").expect(&said);
    assert_mentions(widening, &["HOME_WRITABLE = .cache", "whole network is open"]);

    world.write("~/off.conf", "NETWORK_FILTER_MODE=isolated\nNETWORK_BLOCKLIST=('*')\n");
    assert_mentions(
        &world.launch("config import ~/off.conf").run().success(),
        &["mode = \"none\""],
    );
}

fn a_file_of_another_kind_is_refused(world: &mut World) {
    world.write("project/Agentfile", "FROM scratch\nRUNTIME docker\n");
    assert_mentions(
        &world.launch("config import --save Agentfile").run().refusal(125),
        &["no settings"],
    );
    assert!(!world.exists("~/.config/agent-sandbox/config.toml"));
}
