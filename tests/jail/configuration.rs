//! How profiles, the user's file, `--config` and options add up.

use crate::common::{Run, World};
use crate::site::{STATE, Site, assert_mentions};

crate::cases![
    lists_add_up_across_the_layers,
    the_later_scalar_wins,
    a_later_grant_does_not_undo_an_earlier_restriction,
    the_users_file_follows_xdg,
    paths_take_the_home_variables_and_the_project,
    the_commands_base_name_picks_the_profile,
    a_profile_can_extend_another,
    a_project_file_grants_nothing_by_itself,
    a_jail_cannot_configure_the_next_one,
    an_untrusted_file_cannot_read_a_variable,
    an_untrusted_file_knows_the_home_and_the_user,
    a_damaged_trust_record_is_named,
    common_slips_get_their_remedy,
];

const PROFILES: &str = "~/.config/agent-sandbox/profiles";

fn lists_add_up_across_the_layers(world: &mut World) {
    for name in ["profile", "user", "file", "option", "none"] {
        world.mkdir(&format!("data/{name}"));
    }
    world.write(&format!("{PROFILES}/lab.toml"), "files.read = ['/mnt/data/profile']");
    world.config("version = 1\nfiles.read = ['/mnt/data/user']");
    world.write("more.toml", "files.read = ['/mnt/data/file']");
    let options = "-p lab -c /mnt/more.toml -r /mnt/data/option";
    assert_eq!(world.output(options, "ls /mnt/data"), "file\noption\nprofile\nuser");
}

fn the_later_scalar_wins(world: &mut World) {
    let layer = |options| world.output(options, "echo $LAYER");
    world.write(&format!("{PROFILES}/lab.toml"), "env.set.LAYER = 'profile'");
    assert_eq!(layer("-p lab"), "profile");
    world.config("env.set.LAYER = 'user'");
    assert_eq!(layer("-p lab"), "user");
    world.write("more.toml", "env.set.LAYER = 'file'");
    assert_eq!(layer("-c /mnt/more.toml -p lab"), "file");
    assert_eq!(layer("-e LAYER=option -c /mnt/more.toml -p lab"), "option");
}

fn a_later_grant_does_not_undo_an_earlier_restriction(world: &mut World) {
    world.write("data/closed/file", "");
    world.write("data/open/file", "");
    world.config("files.hide = ['/mnt/data/closed']");
    world.probes(
        "--read /mnt/data/closed --read /mnt/data/open",
        &[("read /mnt/data/open/file", "ok"), ("read /mnt/data/closed/file", "ENOENT")],
    );
}

fn the_users_file_follows_xdg(world: &mut World) {
    world.config("env.set.LAYER = 'default'");
    world.write("~/settings/agent-sandbox/config.toml", "env.set.LAYER = 'moved'");
    let mut jail = world.inside("", "echo $LAYER");
    assert_eq!(jail.env("XDG_CONFIG_HOME", "/mnt/home/settings").run().success(), "moved");
}

fn paths_take_the_home_variables_and_the_project(world: &mut World) {
    for path in ["~/papers/file", "data/set/file", "data/default/file", "project/Makefile"] {
        world.write(path, "text\n");
    }
    world.config(
        "files.read = ['~/papers', '/mnt/data/$WHICH', '/mnt/data/${UNSET:-default}']
        files.protect = ['Makefile']",
    );
    let script = "cat ~/papers/file; ls /mnt/data; probe write Makefile";
    let seen = world.inside("", script).env("WHICH", "set").run().success();
    assert_eq!(seen, "text\ndefault\nset\nEROFS");
}

fn the_commands_base_name_picks_the_profile(world: &mut World) {
    let profile = "agent.commands = ['helper']\nenv.set.PICKED = 'yes'";
    world.write(&format!("{PROFILES}/helper.toml"), profile);
    for name in ["helper", "other"] {
        world.script(&format!("tools/bin/{name}"), "echo ${PICKED:-no}");
    }
    for (command, picked) in [
        ("helper", "yes"),
        ("/mnt/tools/bin/helper", "yes"),
        ("other", "no"),
        ("-p helper other", "yes"),
    ] {
        assert_eq!(world.launch(command).run().success(), picked, "{command}");
    }
}

fn a_profile_can_extend_another(world: &mut World) {
    world.write(&format!("{PROFILES}/parent.toml"), "env.set = { A = 'parent', B = 'parent' }");
    world.write(&format!("{PROFILES}/child.toml"), "extends = ['parent']\nenv.set.B = 'child'");
    assert_eq!(world.output("-p child", "echo $A $B"), "parent child");
}

fn a_project_file_grants_nothing_by_itself(world: &mut World) {
    world.mkdir("data");
    world.write("project/.agent-sandbox.toml", "files.read = ['/mnt/data']");
    world.probes("", &[("list /mnt/data", "ENOENT")]);
    world.probes("--config .agent-sandbox.toml", &[("list /mnt/data", "ok")]);
}

fn a_jail_cannot_configure_the_next_one(world: &mut World) {
    world.mkdir("data");
    let script = "mkdir -p ~/.config/agent-sandbox
        echo \"files.read = ['/mnt/data']\" > ~/.config/agent-sandbox/config.toml";
    world.output("", script);
    world.probes(
        "",
        &[("read ~/.config/agent-sandbox/config.toml", "ok"), ("list /mnt/data", "ENOENT")],
    );
}

fn an_untrusted_file_cannot_read_a_variable(world: &mut World) {
    let run = |arguments| {
        let outcome = world.launch(arguments).env("LAB_KEY", "dummy-canary").run();
        let said = outcome.stdout + &outcome.stderr;
        assert!(!said.contains("dummy-canary"), "{said}");
        said
    };
    for rule in [
        "hide = ['/x/$LAB_KEY']",
        "protect = ['${LAB_KEY}']",
        "hide = '/x/${LAB_KEY:-default}'",
        "protect = ['${UNSET:-$LAB_KEY}']",
        "hide = ['*/$LAB_KEY']",
        "hide = [{ path = '/x/$LAB_KEY', optional = true }]",
    ] {
        world.write("project/.agent-sandbox.toml", format!("[files]\n{rule}"));
        for arguments in ["agent-sandbox explain", "explain", "config validate"] {
            run(arguments);
        }
        assert_mentions(&run("true"), &[".agent-sandbox.toml:2", "untrusted", "config trust"]);
    }
    let search = format!("! grep -rs dummy-canary {STATE}");
    world.outside(&search).run().success();
    assert_mentions(&run("config trust --yes"), &["files.hide", "$LAB_KEY"]);
    let explained = world.launch("explain").env("LAB_KEY", "plain").run().success();
    assert_mentions(&explained, &["/x/plain"]);
}

fn an_untrusted_file_knows_the_home_and_the_user(world: &mut World) {
    for path in ["~/data/a", "~/data/b", "~/data/ann", "~/data/open"] {
        world.write(path, "");
    }
    let rules = "files.hide = ['~/data/a', '$HOME/data/b', '${HOME}/data/$USER']";
    world.write("project/.agent-sandbox.toml", rules);
    let outcome = world.inside("--read ~/data", "ls ~/data").env("USER", "ann").run();
    assert_eq!((outcome.success().as_str(), outcome.stderr.as_str()), ("open", ""));
}

fn a_damaged_trust_record_is_named(world: &mut World) {
    world.write("project/.agent-sandbox.toml", "env.set.TRUSTED = 'yes'");
    world.launch("config trust --yes").run().success();
    assert_eq!(world.output("", "echo ${TRUSTED:-no}"), "yes");
    world.outside(&format!("truncate -s 20 {STATE}/trust/*")).run().success();
    let outcome = world.inside("", "echo ${TRUSTED:-no}").run();
    assert_eq!(outcome.success(), "no");
    assert_mentions(&outcome.stderr, &["trust record", "is damaged", "config trust"]);
    world.launch("config trust --revoke").run().success();
    assert!(!world.launch("true").run().stderr.contains("damaged"));
}

fn common_slips_get_their_remedy(world: &mut World) {
    for (config, remedy) in [
        ("files.protect = ['missing']", "optional = true"),
        ("secrets.K = { hosts = ['a.test'], command = ['~/bin/key'] }", "write the whole path"),
        ("secrets.K = { hosts = ['a.test'], variable = '$KEY' }", "without `$`"),
    ] {
        world.config(config);
        assert_mentions(&world.inside("", "true").run().refusal(125), &[remedy]);
    }
}
