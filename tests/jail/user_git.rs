//! The user's own git settings, hooks and filters work inside as they do outside, less credentials.

use crate::common::{Caller, Need, Run, World};
use crate::git::{as_owner, clone};
use crate::site::{Site, assert_mentions};

const AS_USER: Need = Need::Callers(&[Caller::Ordinary]);

crate::cases![
    every_kind_of_include_decides_as_it_does_outside,
    includes_work_under_the_landlock_backend: [Need::Landlock(6), AS_USER],
    system_and_xdg_settings_carry_over_less_their_secrets,
    a_global_hook_runs_and_cannot_be_changed,
    a_hook_with_a_secret_stays_outside_and_is_named,
    credentials_among_hooks_and_in_commands_stay_outside,
    a_program_brings_its_neighbours_only_in_an_installation,
    a_required_filter_and_the_files_that_settings_name_work,
    a_template_fills_a_new_repository,
    what_cannot_work_is_said_once,
    settings_that_a_jail_could_write_bring_no_other_file_in: [AS_USER],
    packages_that_are_hard_links_are_named_once,
];

fn add_settings(world: &World, text: &str) {
    world.write("~/.gitconfig", world.read("~/.gitconfig") + text);
}

/// Sets `from.NAME` in a file for each condition. Those whose name starts with `not` do not hold.
fn include_by_each_condition(world: &World) {
    clone(world);
    for (name, condition) in [
        ("dir", "gitdir:/mnt/project/"),
        ("anywhere", "gitdir:project/.git"),
        ("case", "gitdir/i:/MNT/Project/"),
        ("branch", "onbranch:feature/"),
        ("remote", "hasconfig:remote.*.url:/mnt/rem*"),
        ("notdir", "gitdir:~/"),
        ("notcase", "gitdir:/MNT/Project/"),
        ("notbranch", "onbranch:main"),
        ("notremote", "hasconfig:remote.*.url:https://**"),
    ] {
        world.write(&format!("~/conf/{name}"), format!("[from]\n{name} = yes\n"));
        add_settings(world, &format!("[includeIf \"{condition}\"]\npath = conf/{name}\n"));
    }
    world.write("top.inc", "[includeIf \"gitdir:./project/\"]\npath = home/conf/beside\n");
    world.write("~/conf/beside", "[from]\nbeside = yes\n");
    add_settings(world, "[include]\npath = /mnt/top.inc\npath = ~/missing\n");
}

const ON_A_FEATURE: &str = "git switch -qC feature/x; git config --get-regexp '^from'";

fn every_kind_of_include_decides_as_it_does_outside(world: &mut World) {
    include_by_each_condition(world);
    let inside = world.output("", ON_A_FEATURE);
    assert_eq!(inside, as_owner(world, ON_A_FEATURE));
    assert!(inside.lines().count() == 6 && !inside.contains("not"), "{inside}");
}

fn includes_work_under_the_landlock_backend(world: &mut World) {
    include_by_each_condition(world);
    assert_eq!(world.output("--backend landlock", ON_A_FEATURE), as_owner(world, ON_A_FEATURE));
}

fn system_and_xdg_settings_carry_over_less_their_secrets(world: &mut World) {
    clone(world);
    for place in ["system", "xdg"] {
        let text = format!("[from]\nplace = {place}\n[forge]\ntoken = hunter2\n");
        world.write(&format!("{place}/git/config"), text);
    }
    add_settings(world, "[from]\nplace = global\n");
    for options in ["", "--read /mnt/system --read /mnt/xdg"] {
        let script = "git config --get-all from.place; git config -l; cat /mnt/*/git/config";
        let mut jail = world.inside(options, script);
        jail.env("GIT_CONFIG_SYSTEM", "/mnt/system/git/config").env("XDG_CONFIG_HOME", "/mnt/xdg");
        let shown = jail.run().success();
        assert!(
            shown.starts_with("system\nxdg\nglobal\n") && !shown.contains("hunter2"),
            "{shown}"
        );
    }
}

fn a_global_hook_runs_and_cannot_be_changed(world: &mut World) {
    clone(world);
    world.script(
        "scanner/scan",
        "! git diff --cached | grep -e leak -e '-----BEGIN RSA PRIVATE KEY'",
    );
    world.link("~/hooks/pre-commit", "/mnt/scanner/scan");
    add_settings(world, "[core]\nhooksPath = ~/hooks\n");
    let commit = |text| format!("echo {text} >new; git add new; git commit -qm {text}");
    assert_eq!(world.inside("", &commit("fine")).run().stderr, "");
    assert_eq!(world.output("", &(commit("leak") + " 2>&1 || echo refused")), "+leak\nrefused");
    assert_eq!(as_owner(world, "git log -1 --format=%s"), "fine");
    world.probes(
        "",
        &[("write /mnt/home/hooks/new", "EROFS"), ("write /mnt/scanner/scan", "EROFS")],
    );
}

fn a_hook_with_a_secret_stays_outside_and_is_named(world: &mut World) {
    clone(world);
    world.script("~/hooks/pre-commit", "echo checked");
    world.script("~/hooks/post-commit", ": https://me:hunter2@chat.test/");
    world.write("~/hooks/settings.sh", "export CHAT_TOKEN='hunter2-hunter2'\n");
    add_settings(world, "[core]\nhooksPath = ~/hooks\n");
    let outcome = world.inside("", "cat ~/hooks/*").run();
    assert!(outcome.success().contains("checked") && !outcome.stdout.contains("hunter2"));
    assert_mentions(&outcome.stderr, &["--read /mnt/home/hooks/post-commit"]);
    assert_mentions(&world.output("--read ~/hooks/post-commit", "cat ~/hooks/*"), &["hunter2"]);
}

fn credentials_among_hooks_and_in_commands_stay_outside(world: &mut World) {
    clone(world);
    for (name, text) in [
        (".netrc", "machine chat.test\nlogin me\npassword hunter\n"),
        (".env", "JIRA_PASSWORD=hunter!pw123\n"),
        ("chat.json", "{\"api_token\": \"hunter\"}\n"),
        ("chat.ini", "password = hunter\n"),
    ] {
        world.write(&format!("~/hooks/{name}"), text);
    }
    let secret = [
        "API_TOKEN=hunter # ci",
        "readonly API_TOKEN=hunter",
        "A=1 PASSWORD='hunter!' tool",
        ": ${API_TOKEN:-hunter}",
        "curl -H 'X-Api-Key: hunter'",
        "curl -H 'Authorization: Bearer hunter'",
        "curl -d '{\"api_token\":\"hunter\"}'",
        "curl -u me:hunter",
        "curl -sSu \"$USER:hunter\"",
        "curl --user=me:hunter",
        "tool --password hunter",
    ];
    for (number, line) in secret.iter().enumerate() {
        world.script(&format!("~/hooks/secret-{number}"), line);
    }
    let harmless = r#"exit 0
        git diff --cached | grep 'API_KEY=' && echo "Found a secret: remove it"
        grep -e "API_KEY=" -e 'password=.*' file
        SECRET_PATTERN='AKIA[0-9A-Z]{16}' SECRETS='password|token' SKIP_SECRETS=1
        API_TOKEN=$(cat file) KEY="$OTHER" tool --token "${API_TOKEN:?is unset}"
        curl -u "me:$PASSWORD" -H "Authorization: Bearer $TOKEN" -H "X-Api-Key: $KEY"
        docker run -u 1000:1000 image; docker run -u root:root image; date -u +%H:%M
        echo "detect-secrets: scanning"; echo "git-secrets: not installed" # first pass: re-format
        key="user.email" JIRA_KEY="PROJ" TOKEN_FILE="token.txt"; sort --key 2
        token = os.environ["TOKEN"]; sorted(names, key=len); send(token=args.token)"#;
    world.script("~/hooks/pre-commit", &format!("echo checked; {harmless}"));
    add_settings(world, "[core]\nhooksPath = ~/hooks\n[difftool \"x\"]\ncmd = curl -u me:hunter\n");
    let script = "grep -rs hunter ~/hooks || :; git config -l | sed -n /hunter/p; git hook run pre-commit 2>&1";
    assert_eq!(world.output("", script), "checked");
}

fn a_program_brings_its_neighbours_only_in_an_installation(world: &mut World) {
    clone(world);
    world.script("~/tools/bin/pg", "echo paged");
    world.script("~/tools/bin/deploy", "API_TOKEN=hunter2");
    world.write("~/tools/share/notes", "hunter2");
    world.script("~/env/bin/edit", "cat ~/env/lib/part");
    world.write("~/env/lib/part", "edited");
    world.write("~/env/pyvenv.cfg", "");
    add_settings(world, "[core]\npager = ~/tools/bin/pg\neditor = ~/env/bin/edit\n");
    let script = "grep -rs hunter2 ~/tools || :; ~/tools/bin/pg; ~/env/bin/edit";
    assert_eq!(world.output("", script), "paged\nedited");

    world.script("~/tools/bin/strip", ". \"$(dirname \"$0\")/../lib/strip.sh\"");
    world.write("~/tools/lib/strip.sh", "cat");
    add_settings(world, "[filter \"strip\"]\nclean = ~/tools/bin/strip\n");
    assert_mentions(&world.inside("", "true").run().stderr, &["--read /mnt/home/tools/lib"]);
}

fn a_required_filter_and_the_files_that_settings_name_work(world: &mut World) {
    clone(world);
    world.script("~/my tools/strip", "grep -v output");
    world.write("~/attributes", "*.ipynb filter=strip\n");
    world.write("~/unwanted", "*.log\n");
    add_settings(
        world,
        "[filter \"strip\"]\nclean = \\\"/mnt/home/my tools/strip\\\" -t\nsmudge = cat\nrequired\n\
         [core]\nattributesFile = ~/attributes\nexcludesFile = ~/unwanted\n",
    );
    let script = "printf 'code\\noutput\\n' >a.ipynb; : >a.log; git add a.ipynb; git show :a.ipynb
        git check-ignore a.log";
    assert_eq!(world.output("", script), "code\na.log");
    // A masked file adds attributes of ours to the user's.
    world.write("project/.env", "API_TOKEN=hunter2hunter2\n");
    assert_eq!(world.output("", &script.replace("a.", "b.")), "code\nb.log");
}

fn a_template_fills_a_new_repository(world: &mut World) {
    clone(world);
    world.script("~/template/hooks/pre-commit", "echo from the template");
    add_settings(world, "[init]\ntemplateDir = ~/template\n");
    let script = "cd /tmp; git init -q new; cd new; git commit -q --allow-empty -m x 2>&1";
    assert_eq!(world.output("", script), "from the template");
}

fn what_cannot_work_is_said_once(world: &mut World) {
    clone(world);
    as_owner(world, "git remote add forge https://forge.test/x");
    world.write("~/keys/age", "hunter2");
    add_settings(
        world,
        "[credential]\nhelper = store\n[commit]\ngpgSign\n[forge]\ntoken = hunter2\n\
         [filter \"crypt\"]\nclean = cat ~/keys/age\n",
    );
    let said = ["credential helpers", "not signed", "`token` in [forge]", "filter.crypt.clean"];
    assert_eq!(world.launch("--quiet true").run().stderr, "");
    let first = world.inside("", "test ! -e ~/keys").run();
    first.success();
    assert_mentions(&first.stderr, &said);
    assert_eq!(world.launch("true").run().stderr, "");
    assert_mentions(&world.launch("explain").run().success(), &said);
}

fn settings_that_a_jail_could_write_bring_no_other_file_in(world: &mut World) {
    clone(world);
    world.write("~/private/notes", "hunter2");
    world.write("~/tool.ini", "[user]\nemail = kept@example.org\n[bank]\npin = hunter2\n");
    world.script("~/private/program", ": hunter2");
    world.script("dotfiles/hooks/pre-commit", "echo checked");
    world.write(
        "dotfiles/gitconfig",
        "[include]\npath = ~/tool.ini\n[commit]\ntemplate = ~/private/notes\n[init]\ntemplateDir = ~/private\n\
         [filter \"x\"]\nclean = ~/private/program\n[core]\nhooksPath = /mnt/dotfiles/hooks\n",
    );
    add_settings(world, "[include]\npath = /mnt/dotfiles/gitconfig\n");
    let search = "grep -rhs hunter2 ~ | wc -l; git config user.email; git hook run pre-commit 2>&1";
    world.config("files.home = 'temporary'");
    assert_eq!(world.output("", search), "4\nkept@example.org\nchecked");
    world.output("--project-dir /mnt/dotfiles", "true");
    assert_eq!(world.output("", search), "0\nkept@example.org\nchecked");
}

fn packages_that_are_hard_links_are_named_once(world: &mut World) {
    for name in ["index.js", "package.json", "README.md"] {
        world.write(&format!("project/node_modules/.pnpm/a@1/node_modules/a/{name}"), "");
    }
    assert_eq!(world.launch("true").run().stderr, "");
    world.outside("cp -al node_modules /mnt/home/store").run().success();
    assert_eq!(world.launch("--protect node_modules true").run().stderr, "");
    let said = ["hard links", "--protect /mnt/project/node_modules"];
    assert_mentions(&world.launch("true").run().stderr, &said);
    assert_eq!(world.launch("true").run().stderr, "");
}
