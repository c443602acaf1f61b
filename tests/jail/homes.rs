//! The three kinds of home, and what a jail may leave in the private one.

use crate::common::{Outcome, Run, World};
use crate::site::{STATE, Site, assert_mentions, ready};

crate::cases![
    the_private_home_starts_empty_and_persists,
    the_real_home_is_never_changed,
    each_project_has_its_own_home,
    running_jails_of_one_project_share_the_home,
    the_state_directory_follows_xdg_and_is_closed_to_others,
    a_new_state_directory_in_a_writable_grant_is_covered,
    a_damaged_version_file_is_named_with_the_remedy,
    seeding_reads_no_hidden_state_but_the_agents_own,
    a_grant_leaves_no_trace_for_a_later_jail,
    toolchains_lie_on_the_home_read_only,
    a_temporary_home_is_gone_at_exit,
    a_readable_home_is_the_real_one_read_only,
    an_agents_state_is_private_to_it_and_persists,
    a_link_left_on_the_way_to_a_mount_point_is_not_followed,
    a_link_left_at_a_mount_point_is_not_followed,
    a_link_left_at_an_agents_directory_is_not_followed,
    links_left_in_an_agents_state_are_not_followed_by_seeding,
];

fn the_private_home_starts_empty_and_persists(world: &mut World) {
    for name in ["notes", ".bashrc", ".profile", ".zshrc", ".bash_history"] {
        world.write(&format!("~/{name}"), "real");
    }
    assert_eq!(world.output("", "echo ~; find ~ -type f"), "/mnt/home");
    world.output("", "mkdir -p ~/.cache; cp /mnt/tools/bin/probe ~/.cache/tool");
    assert_eq!(world.output("", "~/.cache/tool stat ~/.cache"), "ok");
}

fn the_real_home_is_never_changed(world: &mut World) {
    world.write("~/.bashrc", "real");
    world.output("", "echo planted > ~/.bashrc; mkdir ~/.ssh; echo key > ~/.ssh/authorized_keys");
    assert_eq!(world.output("", "cat ~/.bashrc"), "planted");
    assert_eq!(world.read("~/.bashrc"), "real");
    assert!(!world.exists("~/.ssh"));
}

fn each_project_has_its_own_home(world: &mut World) {
    world.mkdir("elsewhere/project");
    world.probes("", &[("write ~/mine", "ok")]);
    let namesake = "cd /mnt/elsewhere/project && $JAIL probe read ~/mine";
    assert_eq!(world.outside(namesake).run().success(), "ENOENT");
    world.probes("", &[("read ~/mine", "ok")]);
}

fn running_jails_of_one_project_share_the_home(world: &mut World) {
    let mut first = ready(&mut world.inside("", "echo ready; read go; cat ~/message"));
    world.output("", "echo hello > ~/message");
    first.send("\n");
    assert_eq!(first.finish().success(), "ready\nhello");
}

fn the_state_directory_follows_xdg_and_is_closed_to_others(world: &mut World) {
    world.mkdir("~/state");
    let mut jail = world.inside("", "touch ~/made");
    jail.env("XDG_STATE_HOME", "/mnt/home/state").run().success();
    let stored = world.tree("~/state/agent-sandbox/projects");
    assert!(stored.iter().any(|name| name.ends_with("/home/made")), "{stored:?}");
    assert!(!world.exists(STATE));
    assert_eq!(world.outside("stat -c %a ~/state/agent-sandbox").run().success(), "700");
}

fn a_damaged_version_file_is_named_with_the_remedy(world: &mut World) {
    world.output("", "echo kept > ~/notes");
    let file = format!("{STATE}/version");
    for content in [&b""[..], b"\n", b"0\n", b"one\n", b"\0\0", b"\xff", &[b'1'; 100]] {
        world.write(&file, content);
        let refusal = world.launch("true").run().refusal(125);
        assert_mentions(&refusal, &["agent-sandbox/version is damaged", "remove that file"]);
    }
    world.write(&file, "2\n");
    assert_mentions(&world.launch("true").run().refusal(125), &["a newer agent-sandbox"]);
    std::fs::remove_file(world.path(&file)).unwrap();
    assert_eq!(world.output("", "cat ~/notes"), "kept");
}

fn seeding_reads_no_hidden_state_but_the_agents_own(world: &mut World) {
    // The name of this profile's file ends with that of the agent's.
    world.write("~/.config/agent-sandbox/profiles/api.toml", "agent.host_state = ['~/.api']");
    world.write("~/.api/notes", "another agent's");
    world.write("~/papers/notes", "plain");
    world.link("~/.pi/agent/skills/other.md", "/mnt/home/.api/notes");
    world.link("~/.pi/agent/skills/twin.md", "/mnt/home/papers/notes");
    assert_eq!(world.output("-p pi", "cat ~/.pi/agent/skills/*"), "plain");
}

fn a_new_state_directory_in_a_writable_grant_is_covered(world: &mut World) {
    world.mkdir("data");
    let script = "probe write /mnt/data/agent-sandbox/planted; probe write /mnt/data/other";
    let mut jail = world.inside("--write /mnt/data", script);
    assert_eq!(jail.env("XDG_STATE_HOME", "/mnt/data").run().success(), "EROFS\nok");
}

fn a_grant_leaves_no_trace_for_a_later_jail(world: &mut World) {
    world.write("~/data/set/file", "data");
    world.write("~/note", "note");
    let grants = "-q --read ~/data/set --read ~/note";
    let mut first =
        ready(&mut world.inside(grants, "echo ready; read _; cat ~/data/set/file ~/note"));
    // While the first one runs, its mount points must stay.
    assert_eq!(world.output("-q", "mkdir ~/own; ls ~"), "data\nnote\nown");
    first.send("\n");
    assert!(first.finish().success().ends_with("datanote"));
    assert_eq!(world.output("-q", "ls ~"), "own");
}

fn toolchains_lie_on_the_home_read_only(world: &mut World) {
    let prefix = "~/.nvm/versions/node/v22.0.0";
    world.script(&format!("{prefix}/bin/node"), "cat \"$(dirname \"$0\")/../lib/runtime\"");
    world.chmod(&world.write(&format!("{prefix}/lib/runtime"), "ran\n"), 0o666);
    let script =
        format!("PATH={prefix}/bin:$PATH $JAIL sh -c 'node; probe write {prefix}/lib/runtime'");
    assert_eq!(world.outside(&script).run().success(), "ran\nEROFS");
}

fn a_temporary_home_is_gone_at_exit(world: &mut World) {
    world.write("~/real", "");
    world.write("temporary.toml", "files.home = 'temporary'");
    world.probes("", &[("write ~/private", "ok")]);
    for _run in 0..2 {
        world.probes(
            "--config /mnt/temporary.toml",
            &[
                ("stat ~/real", "ENOENT"),
                ("stat ~/private", "ENOENT"),
                ("stat ~/passing", "ENOENT"),
                ("write ~/passing", "ok"),
            ],
        );
    }
    assert!(!world.tree("~").iter().any(|name| name.ends_with("passing")));
}

fn a_readable_home_is_the_real_one_read_only(world: &mut World) {
    world.chmod(&world.write("~/papers/draft", ""), 0o666);
    world.config("files.home = 'read'");
    world.probes(
        "",
        &[
            ("read ~/papers/draft", "ok"),
            ("write ~/papers/draft", "EROFS"),
            ("write ~/new", "EROFS"),
            ("write new", "ok"),
        ],
    );
}

/// Installs a `claude` that runs `$ACT`. Its name picks the profile.
fn as_agent(world: &World, script: &str) -> Outcome {
    if !world.exists("tools/bin/claude") {
        world.script("tools/bin/claude", "eval \"$ACT\"");
    }
    world.launch("claude").env("ACT", script).run()
}

fn an_agents_state_is_private_to_it_and_persists(world: &mut World) {
    world.write("~/.claude/.credentials.json", "secret");
    let script = "probe read ~/.claude/.credentials.json; probe write ~/.claude/login";
    assert_eq!(as_agent(world, script).success(), "ENOENT\nok");
    assert_eq!(as_agent(world, "probe read ~/.claude/login").success(), "ok");
    world.probes("", &[("read ~/.claude/login", "ENOENT")]);
    assert_eq!(world.tree("~/.claude"), [".credentials.json"]);
}

/// A jail that meets a link of an earlier one either carries on or stops and says where.
#[track_caller]
fn assert_ran_or_explained(outcome: &Outcome, expected: &str, link: &str) {
    if outcome.status.success() {
        assert_eq!(outcome.success(), expected);
    } else {
        assert_mentions(&outcome.refusal(125), &[link]);
    }
}

/// The target for links, as the host names it and as a launcher that has changed root might.
fn victims(world: &World) -> [String; 2] {
    world.write("victim/file", "kept");
    ["/mnt/victim".to_owned(), format!("{}mnt/victim", "../".repeat(12))]
}

#[track_caller]
fn assert_victim_untouched(world: &World) {
    assert_eq!(world.tree("victim"), ["file"]);
    assert_eq!(world.read("victim/file"), "kept");
}

fn a_link_left_on_the_way_to_a_mount_point_is_not_followed(world: &mut World) {
    world.write("~/papers/drafts/one", "text");
    for victim in victims(world) {
        world.output("", &format!("rm -rf ~/papers; ln -s {victim} ~/papers"));
        let later = world.inside("--read ~/papers/drafts", "cat ~/papers/drafts/one").run();
        assert_ran_or_explained(&later, "text", "papers");
        assert_victim_untouched(world);
    }
}

fn a_link_left_at_a_mount_point_is_not_followed(world: &mut World) {
    world.write("~/notes", "text");
    for victim in victims(world) {
        world.output("", &format!("rm -f ~/notes; ln -s {victim}/new ~/notes"));
        assert_ran_or_explained(
            &world.inside("--read ~/notes", "cat ~/notes").run(),
            "text",
            "notes",
        );
        assert_victim_untouched(world);
    }
}

fn a_link_left_at_an_agents_directory_is_not_followed(world: &mut World) {
    world.write("~/.claude/CLAUDE.md", "instructions");
    for victim in victims(world) {
        let plant =
            "rm -rf ~/.claude ~/.claude.json; ln -s $V ~/.claude; ln -s $V/file ~/.claude.json";
        world.inside("", plant).env("V", victim).run().success();
        let later =
            as_agent(world, "probe read ~/.claude/file; probe write ~/.claude/.claude.json");
        assert_ran_or_explained(&later, "ENOENT\nok", ".claude");
        assert_victim_untouched(world);
    }
}

fn links_left_in_an_agents_state_are_not_followed_by_seeding(world: &mut World) {
    world.write("~/.claude/CLAUDE.md", "first");
    assert_eq!(as_agent(world, "cat ~/.claude/CLAUDE.md").success(), "first");
    for (round, victim) in victims(world).iter().enumerate() {
        let plant = format!(
            "cd ~/.claude; rm -rf CLAUDE.md commands
            ln -s {victim}/file CLAUDE.md; ln -s {victim} commands"
        );
        as_agent(world, &plant).success();
        world.write("~/.claude/CLAUDE.md", format!("version {round}"));
        world.write(&format!("~/.claude/commands/{round}.md"), "a command");
        assert_eq!(as_agent(world, "grep -rs kept ~/.claude; echo ran").success(), "ran");
        assert_victim_untouched(world);
    }
}
