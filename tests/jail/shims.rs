//! Typing an agent's name starts it jailed, and other words that a newcomer types.

use crate::common::{Caller, Need, Run, Terminal, World};
use crate::site::{Site, assert_mentions};

crate::cases![
    a_shim_jails_the_agent_and_passes_its_words,
    an_agent_in_a_jail_can_start_another,
    a_jails_variables_do_not_switch_a_shim_off: [Need::Program("setpriv")],
    an_agent_starts_by_its_shim_under_the_landlock_backend: [Need::Landlock(6), Need::Callers(&[Caller::Ordinary])],
    a_shim_without_its_launcher_starts_nothing,
    a_shim_that_is_not_first_on_the_path_is_named,
    only_shims_are_replaced_or_removed,
    shims_are_not_put_where_a_jail_wrote,
    the_exit_says_how_to_resume_unless_a_shim_does_it,
    help_and_a_bare_jails_answer,
    explain_advises_the_option_that_fits_the_file,
];

const SHIMS: &str = "~/.local/share/agent-sandbox/shims";
const FIRST: &str = "PATH=~/.local/share/agent-sandbox/shims:$PATH";

/// Installs an agent that says whether it can read a key of the host, and then its last two words.
fn install_agent(world: &World) {
    world.write("~/.ssh/key", "");
    let body = "probe read ~/.ssh/key; while [ $# -gt 2 ]; do shift; done; printf '%s|' \"$@\"";
    world.script("tools/bin/claude", body);
}

fn a_shim_jails_the_agent_and_passes_its_words(world: &mut World) {
    install_agent(world);
    assert_eq!(world.outside("claude a").run().success(), "ok\na|");
    world.launch("config shims install").run().success();
    assert_eq!(world.tree(SHIMS).len(), 1);
    for launcher in ["", "$JAIL"] {
        let typed = world.outside(&format!("{FIRST}; {launcher} claude --read -- 'a  $b'")).run();
        assert_eq!(typed.success(), "ENOENT\n--|a  $b|");
    }
    world.launch("config shims remove").run().success();
    assert_eq!(world.outside(&format!("{FIRST}; claude a")).run().success(), "ok\na|");
}

fn an_agent_in_a_jail_can_start_another(world: &mut World) {
    install_agent(world);
    world.mkdir("site");
    world.launch("config shims install --dir /mnt/site/shims claude").run().success();
    let script = "PATH=/mnt/site/shims:$PATH; $JAIL sh -c 'command -v claude; claude a'";
    assert_eq!(world.outside(script).run().success(), "/mnt/site/shims/claude\nENOENT\na|");
}

fn a_jails_variables_do_not_switch_a_shim_off(world: &mut World) {
    install_agent(world);
    world.launch("config shims install").run().success();
    // A container or a service manager may have set that flag.
    for start in ["", "setpriv --no-new-privs"] {
        let script =
            format!("{FIRST}; SANDBOX_ACTIVE=1 SANDBOX_PROJECT_DIR=$PWD {start} claude a b");
        assert_eq!(world.outside(&script).run().success(), "ENOENT\na|b|");
    }
}

fn an_agent_starts_by_its_shim_under_the_landlock_backend(world: &mut World) {
    install_agent(world);
    world.mkdir("site");
    world.launch("config shims install --dir /mnt/site/shims claude").run().success();
    let jail = "$JAIL --backend landlock --network none";
    let script = format!("PATH=/mnt/site/shims:$PATH; {jail} sh -c 'command -v claude; claude a'");
    assert_eq!(world.outside(&script).run().success(), "/mnt/site/shims/claude\nENOENT\na|");
}

fn a_shim_without_its_launcher_starts_nothing(world: &mut World) {
    install_agent(world);
    world.launch("config shims install").run().success();
    std::fs::remove_file(world.launcher()).unwrap();
    let outcome = world.outside(&format!("{FIRST}; claude a")).run();
    assert_mentions(&outcome.stderr, &["agent-sandbox: not found"]);
    assert_eq!((outcome.status.code(), outcome.stdout.as_str()), (Some(127), ""));
}

fn a_shim_that_is_not_first_on_the_path_is_named(world: &mut World) {
    install_agent(world);
    let said = world.launch("config shims install").run().stderr;
    assert_mentions(&said, &["claude will still start UNJAILED"]);
    let advised = said.lines().last().unwrap();
    let again = world.outside(&format!("{advised}; $JAIL config shims install; claude a b")).run();
    assert_eq!(again.success(), "ENOENT\na|b|");
    assert_mentions(&again.stderr, &["in force"]);
}

fn only_shims_are_replaced_or_removed(world: &mut World) {
    install_agent(world);
    let before = world.read("tools/bin/claude");
    let refused = world.launch("config shims install --dir /mnt/tools/bin codex claude").run();
    assert_mentions(&refused.refusal(125), &["/mnt/tools/bin/claude exists and is no shim"]);
    world.launch("config shims remove --dir /mnt/tools/bin claude").run().success();
    assert!(world.read("tools/bin/claude") == before && !world.exists("tools/bin/codex"));
    assert_mentions(&world.launch("config shims install cluade").run().refusal(125), &["`claude`"]);
}

fn shims_are_not_put_where_a_jail_wrote(world: &mut World) {
    world.launch("true").run().success();
    let refused = world.launch("config shims install --dir bin claude").run();
    assert_mentions(&refused.refusal(125), &["a jail could have written"]);
}

fn the_exit_says_how_to_resume_unless_a_shim_does_it(world: &mut World) {
    install_agent(world);
    world.config("network.mode = 'none'");
    let (launcher, mut terminal) = (world.launcher(), Terminal::open(world));
    assert_mentions(
        &terminal.run(&format!("{launcher} claude")),
        &["put `agent-sandbox` before `claude`"],
    );
    assert!(!terminal.run(&format!("{launcher} claude --version")).contains("to resume"));
    terminal.run(&format!("{FIRST}; {launcher} config shims install"));
    let shimmed = terminal.run("claude");
    assert!(shimmed.contains("ENOENT") && !shimmed.contains("to resume"), "{shimmed}");
}

fn help_and_a_bare_jails_answer(world: &mut World) {
    assert_eq!(world.launch("help").run().success(), world.launch("--help").run().success());
    assert_mentions(&world.launch("help config shims").run().success(), &["install", "remove"]);
    world.script("tools/bin/help", "echo jailed: $SANDBOX_ACTIVE");
    assert_eq!(world.launch("help").run().success(), "jailed: 1");

    world.launch("doctor").run();
    let listed = world.launch("jails").run().success();
    assert!(listed.lines().count() == 2 && listed.ends_with("help"), "{listed}");
    assert!(world.launch("jails list --all").run().success().lines().count() > 2);
}

fn explain_advises_the_option_that_fits_the_file(world: &mut World) {
    let _server = world.listen("/mnt/home/server.sock");
    world.outside("mkfifo ~/pipe").run().success();
    for (path, option) in [("/mnt/home/server.sock", "--socket"), ("/mnt/home/pipe", "--write")] {
        let advice = format!("{option} {path}");
        assert_mentions(&world.launch(&format!("explain --path {path}")).run().stdout, &[&advice]);
        world.launch(&format!("{advice} true")).run().success();
    }
}
