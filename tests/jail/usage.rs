//! A mistake gives one clear message, the documented status, and no run.

use crate::common::{Run, Terminal, World};
use crate::site::{Site, assert_mentions};

crate::cases![
    help_and_version_go_to_stdout,
    no_command_is_a_usage_error,
    a_missing_command_gives_127,
    a_command_that_cannot_be_executed_gives_126,
    a_bad_option_gives_125,
    a_bad_configuration_names_the_file_and_the_line,
    a_bad_rule_in_the_configuration_stops_the_run,
    a_configuration_that_cannot_be_read_stops_the_run,
    profiles_that_extend_each_other_do_not_hang,
    the_home_and_wider_directories_are_never_projects,
    credential_and_state_directories_are_never_projects,
    a_slip_gets_a_hint,
];

/// Asserts that the options stop the run, with a message that has these words.
#[track_caller]
fn assert_stops(world: &World, options: &str, words: &[&str]) {
    assert_mentions(&world.inside(options, "echo ran").run().refusal(125), words);
}

fn help_and_version_go_to_stdout(world: &mut World) {
    assert_mentions(&world.launch("--help").run().success(), &["--read", "--allow", "--dry-run"]);
    assert_mentions(&world.launch("--version").run().success(), &[env!("CARGO_PKG_VERSION")]);
}

fn no_command_is_a_usage_error(world: &mut World) {
    for arguments in ["", "run", "--", "--read /usr"] {
        let message = world.launch(arguments).run().refusal(125);
        assert_mentions(&message.to_lowercase(), &["command"]);
    }
}

fn a_missing_command_gives_127(world: &mut World) {
    for command in ["no-such-program", "./no-such-program", "/mnt/no-such-program"] {
        assert_mentions(&world.launch(command).run().refusal(127), &["no-such-program"]);
    }
}

fn a_command_that_cannot_be_executed_gives_126(world: &mut World) {
    world.write("project/notes", "echo ran");
    world.mkdir("project/folder");
    for name in ["notes", "folder"] {
        assert_mentions(&world.launch(&format!("./{name}")).run().refusal(126), &[name]);
    }
}

fn a_bad_option_gives_125(world: &mut World) {
    world.write("file", "");
    for (options, words) in [
        ("--raed /usr", &["--raed", "--read"][..]),
        ("--network open", &["open", "allowlist"]),
        ("--profile cluade", &["cluade", "claude"]),
        ("--allow @gitbub", &["gitbub"]),
        ("--allow 'not a host'", &["not a host"]),
        ("--read /mnt/absent", &["/mnt/absent"]),
        ("--write /mnt/absent", &["/mnt/absent"]),
        ("--hide absent", &["absent"]),
        ("--protect absent", &["absent"]),
        ("--read ''", &[]),
        ("--socket /mnt/file", &["/mnt/file", "socket"]),
        ("--device /mnt/file", &["/mnt/file", "device"]),
        ("--project-dir /mnt/absent", &["/mnt/absent"]),
        ("--project-dir /mnt/file", &["/mnt/file"]),
        ("--env =value", &[]),
        ("--keep-fd 3", &["3"]),
        ("--keep-fd 77", &["77"]),
    ] {
        assert_stops(world, options, words);
    }
    assert_eq!(world.tree("project"), [""; 0]);
}

fn a_bad_configuration_names_the_file_and_the_line(world: &mut World) {
    for (mistake, words) in [
        ("[files]\nraed = []", &["raed", "read"][..]),
        ("\n[netwrok]", &["netwrok", "network"]),
        ("[files]\nread = true", &[]),
        ("[files]\nhome = 'privat'", &["privat", "private"]),
        ("[files]\nread = [,]", &[]),
        ("\nversion = 99", &["99"]),
    ] {
        world.config(&format!("{}{mistake}", "\n".repeat(40)));
        assert_stops(world, "", &[&["config.toml", "42"], words].concat());
    }
}

fn a_bad_rule_in_the_configuration_stops_the_run(world: &mut World) {
    for (rule, word) in [
        ("files.read = ['/mnt/$UNSET_NAME']", "UNSET_NAME"),
        ("files.read = ['/mnt/absent']", "/mnt/absent"),
        ("network.allow = ['not a host']", "not a host"),
        ("extends = ['absent']", "absent"),
    ] {
        world.config(rule);
        assert_stops(world, "", &["config.toml", word]);
    }
    world.config("files.read = ['/mnt/$EMPTY_NAME']");
    assert_mentions(
        &world.launch("true").env("EMPTY_NAME", "").run().refusal(125),
        &["EMPTY_NAME"],
    );
}

fn a_configuration_that_cannot_be_read_stops_the_run(world: &mut World) {
    assert_stops(world, "--config /mnt/absent.toml", &["/mnt/absent.toml"]);
    world.write("binary.toml", b"\xff\xfe");
    assert_stops(world, "--config /mnt/binary.toml", &["/mnt/binary.toml"]);
    world.mkdir("~/.config/agent-sandbox/config.toml");
    assert_stops(world, "", &["config.toml"]);
}

fn profiles_that_extend_each_other_do_not_hang(world: &mut World) {
    world.write("~/.config/agent-sandbox/profiles/hen.toml", "extends = ['egg']");
    world.write("~/.config/agent-sandbox/profiles/egg.toml", "extends = ['hen']");
    let outcome = world.launch("--profile hen true").run();
    assert!(matches!(outcome.status.code(), Some(0 | 125)), "{outcome:?}");
}

fn the_home_and_wider_directories_are_never_projects(world: &mut World) {
    world.link("alias", "home");
    for directory in ["/mnt/home", "/mnt/alias", "/mnt", "/", "/usr", "/etc", "/tmp"] {
        let entered = world.outside(&format!("cd {directory} && $JAIL echo ran")).run();
        assert_mentions(&entered.refusal(125), &["project"]);
        assert_stops(world, &format!("--project-dir {directory}"), &["project"]);
    }
}

fn credential_and_state_directories_are_never_projects(world: &mut World) {
    for directory in ["~/.ssh", "~/.aws/cache", "~/.local/state/agent-sandbox/projects"] {
        world.mkdir(directory);
        let entered = world.outside(&format!("cd {directory} && $JAIL echo ran")).run();
        assert_mentions(&entered.refusal(125), &["project"]);
    }
}

fn a_slip_gets_a_hint(world: &mut World) {
    world.script("elsewhere/tool", "true");
    let mut terminal = Terminal::open(world);
    for (line, hint) in [
        ("docter", "did you mean `doctor`?"),
        ("cluade", "did you mean `claude`?"),
        ("'make test'", "sh -c"),
        ("--hide /mnt/elsewhere /mnt/elsewhere/tool", "grant its directory with --read"),
        ("no-such-tool", "not found outside either"),
        ("--read /etc /usr true", "takes one path each"),
        ("false --allow example.org", "put it first"),
        ("explain example.org", "--path or --host"),
        ("config allow /mnt/project/../elsewhere", "read /mnt/elsewhere,"),
    ] {
        assert_mentions(&terminal.run(&format!("agent-sandbox {line}")), &[hint]);
    }
}
