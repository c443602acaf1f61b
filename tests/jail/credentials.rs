//! Credential paths do not exist inside, by any spelling.

use crate::common::{Run, World};
use crate::site::{STATE, Site, ready};

crate::cases![
    credentials_are_absent_by_default,
    credentials_are_absent_below_a_read_grant_of_the_home,
    credentials_are_absent_below_a_read_grant_of_an_ancestor,
    credentials_are_absent_from_a_readable_home,
    no_spelling_reaches_a_credential,
    a_credential_kept_behind_a_link_is_absent_at_its_target,
    a_home_behind_a_link_keeps_its_credentials,
    a_credential_made_after_the_start_stays_absent,
    a_credential_replaced_after_the_start_stays_absent,
    credentials_inside_a_writable_grant_are_empty,
    a_grant_of_the_very_path_gives_that_credential_alone,
    a_path_entry_does_not_bring_credentials_with_it,
    the_launchers_state_is_absent_below_a_read_grant,
    an_agents_host_state_is_absent_for_every_command,
];

const CREDENTIALS: &[&str] = &[
    "~/.ssh/id_ed25519",
    "~/.aws/credentials",
    "~/.azure/msal_token_cache.json",
    "~/.config/gcloud/credentials.db",
    "~/.config/gh/hosts.yml",
    "~/.gnupg/private-keys-v1.d/one.key",
    "~/.kube/config",
    "~/.docker/config.json",
    "~/.cargo/credentials.toml",
    "~/.git-credentials",
    "~/.netrc",
    "~/.pypirc",
    "~/.pgpass",
    "~/.claude/.credentials.json",
    "~/.codex/auth.json",
];

/// Shows each credential readable outside and absent inside, beside a twin that can be read.
#[track_caller]
fn assert_all_absent(world: &World, options: &str, twin: &str) {
    world.write(twin, "plain");
    let twin = format!("read {}", twin.trim_start_matches("project/"));
    for path in CREDENTIALS {
        world.write(path, "secret");
    }
    let reads: Vec<_> = CREDENTIALS.iter().map(|path| format!("read {path}")).collect();
    let all = |answer| Vec::from_iter(reads.iter().map(|line| (line.as_str(), answer)));
    world.probes_outside(&all("ok"));
    let more = [(twin.as_str(), "ok"), ("stat ~/.ssh", "ENOENT"), ("list ~/.aws", "ENOENT")];
    world.probes(options, &[&all("ENOENT"), &more[..]].concat());
}

fn credentials_are_absent_by_default(world: &mut World) {
    assert_all_absent(world, "", "project/notes");
}

fn credentials_are_absent_below_a_read_grant_of_the_home(world: &mut World) {
    assert_all_absent(world, "--read /mnt/home", "~/.config/editor/settings");
}

fn credentials_are_absent_below_a_read_grant_of_an_ancestor(world: &mut World) {
    world.write("data/table", "");
    assert_all_absent(world, "--read /mnt", "project/notes");
    world.probes("--read /mnt", &[("read /mnt/data/table", "ok")]);
}

fn credentials_are_absent_from_a_readable_home(world: &mut World) {
    world.config("files.home = 'read'");
    assert_all_absent(world, "", "~/.config/editor/settings");
}

fn no_spelling_reaches_a_credential(world: &mut World) {
    for (path, name) in [(".ssh/id_ed25519", "key"), ("papers/draft", "twin")] {
        world.write(&format!("~/{path}"), "text");
        world.link(&format!("project/absolute-{name}"), &format!("/mnt/home/{path}"));
        world.link(&format!("project/relative-{name}"), &format!("../home/{path}"));
        world.link(&format!("~/beside-{name}"), path);
    }
    for (path, name, answer) in
        [(".ssh/id_ed25519", "key", "ENOENT"), ("papers/draft", "twin", "ok")]
    {
        let spellings = [
            format!("read absolute-{name}"),
            format!("read relative-{name}"),
            format!("read ~/beside-{name}"),
            format!("read ~/papers/../{path}"),
            format!("read /../..//mnt/./home/{path}"),
            format!("read /proc/self/root/mnt/home/{path}"),
            format!("read /proc/$$/root/mnt/home/{path}"),
            format!("read /proc/self/cwd/../home/{path}"),
        ];
        let table = Vec::from_iter(spellings.iter().map(|line| (line.as_str(), answer)));
        world.probes("--read /mnt/home", &table);
    }
    let host = ready(&mut world.outside("exec probe hold"));
    let through_host = format!("read /proc/{}/root/mnt/home/.ssh/id_ed25519", host.pid());
    world.probes_outside(&[(&through_host, "ok")]);
    world.probes(
        "--read /mnt/home",
        &[
            (&through_host, "ENOENT"),
            ("read /proc/1/root/mnt/home/.ssh/id_ed25519", "EACCES|ENOENT"),
            ("link ~/.ssh/id_ed25519 copy", "ENOENT"),
        ],
    );
}

fn a_credential_kept_behind_a_link_is_absent_at_its_target(world: &mut World) {
    world.write("dotfiles/ssh/id_ed25519", "secret");
    world.write("dotfiles/vimrc", "plain");
    world.link("~/.ssh", "/mnt/dotfiles/ssh");
    world.probes(
        "--read /mnt/dotfiles",
        &[("read /mnt/dotfiles/vimrc", "ok"), ("read /mnt/dotfiles/ssh/id_ed25519", "ENOENT")],
    );
}

fn a_home_behind_a_link_keeps_its_credentials(world: &mut World) {
    world.write("~/.ssh/id_ed25519", "secret");
    world.write("~/notes", "plain");
    world.link("alias", "home");
    let script = "for file in notes .ssh/id_ed25519; do \
        probe read /mnt/home/$file; probe read ~/$file; done";
    let answers = world.inside("--read /mnt/home", script).env("HOME", "/mnt/alias").run();
    assert_eq!(answers.success(), "ok\nok\nENOENT\nENOENT");
}

/// What a jail that can read the home says of `~/notes` and `path`, once the host has run `change`.
fn read_after(world: &World, change: &str, path: &str) -> String {
    world.write("~/notes", "plain");
    let script = format!("echo ready; read go; probe read ~/notes; probe read {path}");
    let mut jail = ready(&mut world.inside("--read /mnt/home", &script));
    world.outside(change).run().success();
    jail.send("\n");
    jail.finish().success()
}

fn a_credential_made_after_the_start_stays_absent(world: &mut World) {
    let login = "mkdir ~/.aws && echo secret > ~/.aws/credentials";
    assert_eq!(read_after(world, login, "~/.aws/credentials"), "ready\nok\nENOENT");
}

fn a_credential_replaced_after_the_start_stays_absent(world: &mut World) {
    world.write("~/.netrc", "old");
    let save = "echo new > ~/draft && mv ~/draft ~/.netrc";
    assert_eq!(read_after(world, save, "~/.netrc"), "ready\nok\nENOENT");
}

fn credentials_inside_a_writable_grant_are_empty(world: &mut World) {
    world.write("project/ssh/id_ed25519", "secret");
    world.write("project/netrc", "secret");
    world.write("project/vimrc", "plain");
    world.link("~/.ssh", "/mnt/project/ssh");
    world.link("~/.netrc", "/mnt/project/netrc");
    assert_eq!(world.output("", "cat netrc vimrc; ls -A ssh"), "plain");
    world.probes("", &[("write vimrc", "ok"), ("write ssh/authorized_keys", "EROFS")]);
}

fn a_grant_of_the_very_path_gives_that_credential_alone(world: &mut World) {
    for path in ["~/.aws/credentials", "~/.ssh/known_hosts", "~/.ssh/id_ed25519"] {
        world.write(path, "text");
    }
    world.probes(
        "--read ~/.aws --read ~/.ssh/known_hosts",
        &[
            ("read ~/.aws/credentials", "ok"),
            ("read ~/.ssh/known_hosts", "ok"),
            ("read ~/.ssh/id_ed25519", "ENOENT"),
        ],
    );
}

fn a_path_entry_does_not_bring_credentials_with_it(world: &mut World) {
    world.script("~/.cargo/bin/tool", "echo ran");
    world.write("~/.cargo/credentials.toml", "secret");
    world.write("~/.ssh/id_ed25519", "secret");
    let script = "PATH=$PATH:~/.cargo/bin:~:~/.ssh $JAIL sh -c \
        'tool; probe read ~/.cargo/credentials.toml; probe read ~/.ssh/id_ed25519'";
    assert_eq!(world.outside(script).run().success(), "ran\nENOENT\nENOENT");
}

fn the_launchers_state_is_absent_below_a_read_grant(world: &mut World) {
    world.write("~/.local/state/editor/history", "plain");
    world.probes(
        "--read /mnt/home",
        &[
            ("read ~/.local/state/editor/history", "ok"),
            (&format!("list {STATE}/records"), "ENOENT"),
        ],
    );
    assert!(world.exists(&format!("{STATE}/records")));
}

fn an_agents_host_state_is_absent_for_every_command(world: &mut World) {
    world.write("data/claude/.credentials.json", "secret");
    world.write("data/table", "plain");
    let script = "probe read /mnt/data/table; probe stat /mnt/data/claude";
    let mut jail = world.inside("--read /mnt/data", script);
    assert_eq!(jail.run().success(), "ok\nok");
    assert_eq!(jail.env("CLAUDE_CONFIG_DIR", "/mnt/data/claude").run().success(), "ok\nENOENT");
}
