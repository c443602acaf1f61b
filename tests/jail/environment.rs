//! The environment is inherited, less secrets and host sockets.

use std::collections::BTreeMap;

use crate::common::{Run, World};
use crate::site::{Site, assert_mentions};

crate::cases![
    secret_names_are_dropped_in_any_letter_case,
    secret_values_are_dropped_under_any_name,
    host_sockets_and_directories_are_dropped,
    module_conda_and_compiler_variables_stay,
    the_jail_announces_itself,
    an_option_passes_or_sets_a_variable,
    the_configuration_passes_blocks_and_sets,
    a_clean_environment_keeps_only_the_basics_and_what_is_passed,
    a_profile_has_a_placeholder_for_its_own_providers_key_and_no_other,
    no_proxy_variable_gets_in,
];

type Variables<'a> = &'a [(&'a str, &'a str)];

/// The environment of `agent-sandbox ARGUMENTS`, which must print it as `env -0` does.
#[track_caller]
fn seen(world: &World, arguments: &str, given: Variables) -> BTreeMap<String, String> {
    let listing = world.launch(arguments).envs(given.iter().copied()).run().success();
    let pairs = listing.split_terminator('\0').map(|entry| entry.split_once('=').unwrap());
    pairs.map(|(name, value)| (name.to_owned(), value.to_owned())).collect()
}

#[track_caller]
fn assert_sorted(world: &World, arguments: &str, kept: Variables, dropped: Variables) {
    let inside = seen(world, arguments, &[kept, dropped].concat());
    for (name, value) in kept {
        assert_eq!(inside.get(*name).map(String::as_str), Some(*value), "{name}");
    }
    for (name, value) in dropped {
        assert_ne!(inside.get(*name).map(String::as_str), Some(*value), "{name}");
    }
}

fn named<'a>(names: &[&'a str]) -> Vec<(&'a str, &'a str)> {
    names.iter().map(|name| (*name, "value")).collect()
}

fn secret_names_are_dropped_in_any_letter_case(world: &mut World) {
    let kept = named(&["GIT_AUTHOR_NAME", "TOKENIZERS_PARALLELISM", "KEYBOARD", "EDITOR"]);
    let dropped = named(&[
        "GITHUB_TOKEN",
        "github_token",
        "Db_Password",
        "PGPASSWORD",
        "AWS_SECRET_ACCESS_KEY",
        "OPENAI_API_KEY",
        "ANTHROPIC_API_KEY",
        "myApiKey",
    ]);
    assert_sorted(world, "env -0", &kept, &dropped);
}

fn secret_values_are_dropped_under_any_name(world: &mut World) {
    // Assembled here, so that no secret scanner stops at this file.
    let token = format!("ghp_{}", "a1B2".repeat(9));
    let key =
        format!("-----BEGIN OPENSSH {0} KEY-----\nAAAA\n-----END OPENSSH {0} KEY-----", "PRIVATE");
    let kept =
        [("PLAIN_URL", "postgres://me@db.test/lab"), ("CHAIN", "-----BEGIN CERTIFICATE-----")];
    let dropped = [("LAB_URL", "postgres://me:pw@db.test/lab"), ("ONE", &token), ("OTHER", &key)];
    assert_sorted(world, "env -0", &kept, &dropped);
}

fn host_sockets_and_directories_are_dropped(world: &mut World) {
    let dropped = [
        ("SSH_AUTH_SOCK", "/mnt/none/agent"),
        ("DBUS_SESSION_BUS_ADDRESS", "unix:path=/mnt/none/bus"),
        ("DOCKER_HOST", "unix:///mnt/none/docker"),
        ("TMUX", "/mnt/none/tmux,1,0"),
        ("WAYLAND_DISPLAY", "/mnt/none/wayland"),
        ("XDG_CONFIG_HOME", "/mnt/home/config"),
        ("XDG_CACHE_HOME", "/mnt/home/cache"),
        ("XDG_DATA_HOME", "/mnt/home/data"),
        ("XDG_STATE_HOME", "/mnt/home/state"),
    ];
    assert_sorted(world, "env -0", &[("TERM", "xterm"), ("LANG", "C.UTF-8")], &dropped);
}

fn module_conda_and_compiler_variables_stay(world: &mut World) {
    let mut kept = named(&[
        "MODULEPATH",
        "LOADEDMODULES",
        "_LMFILES_",
        "LMOD_CMD",
        "_ModuleTable001_",
        "CONDA_PREFIX",
        "CONDA_DEFAULT_ENV",
        "CC",
        "CFLAGS",
        "LD_LIBRARY_PATH",
        "PKG_CONFIG_PATH",
        "CUDA_VISIBLE_DEVICES",
    ]);
    kept.extend([("EMPTY", ""), ("LINES_AND_SIGNS", "a=b\nc")]);
    assert_sorted(world, "env -0", &kept, &[]);
    // A shell on the way would drop this name.
    let function = world
        .jail(&["printenv", "BASH_FUNC_module%%"])
        .env("BASH_FUNC_module%%", "() { :; }")
        .run();
    assert_eq!(function.success(), "() { :; }");
}

fn the_jail_announces_itself(world: &mut World) {
    let inside = seen(world, "env -0", &[("SANDBOX_PROJECT_DIR", "/stale")]);
    assert_eq!(inside["SANDBOX_ACTIVE"], "1");
    assert_eq!(inside["SANDBOX_PROJECT_DIR"], "/mnt/project");
    assert_eq!(inside["HOME"], "/mnt/home");
    assert_mentions(&world.output("", "agent-sandbox --version"), &[env!("CARGO_PKG_VERSION")]);
}

fn an_option_passes_or_sets_a_variable(world: &mut World) {
    assert_sorted(world, "--env MY_TOKEN env -0", &named(&["MY_TOKEN"]), &named(&["OTHER_TOKEN"]));
    let inside = seen(world, "-e A=1=2 -e B= -e MY_TOKEN=given env -0", &[("A", "old")]);
    assert_eq!([&inside["A"], &inside["B"], &inside["MY_TOKEN"]], ["1=2", "", "given"]);
}

fn the_configuration_passes_blocks_and_sets(world: &mut World) {
    world.config(
        "[env]
        pass = ['MY_APP_*', 'INTERNAL_NAME', 'TIED']
        block = ['INTERNAL_*', 'MY_APP_DEBUG', 'TIED']
        set = { RUST_LOG = 'info' }",
    );
    let kept = named(&["MY_APP_MODE", "INTERNAL_NAME", "UNRELATED"]);
    assert_sorted(world, "env -0", &kept, &named(&["INTERNAL_HOST", "MY_APP_DEBUG", "TIED"]));
    assert_eq!(seen(world, "env -0", &[("RUST_LOG", "trace")])["RUST_LOG"], "info");
}

fn a_clean_environment_keeps_only_the_basics_and_what_is_passed(world: &mut World) {
    world.config("env = { clean = true, pass = ['WANTED'] }");
    let kept = [("WANTED", "value"), ("TERM", "xterm"), ("HOME", "/mnt/home")];
    assert_sorted(world, "env -0", &kept, &named(&["CFLAGS", "UNRELATED"]));
    world.probes("", &[("write made", "ok")]);
}

fn a_profile_has_a_placeholder_for_its_own_providers_key_and_no_other(world: &mut World) {
    for (agent, own, other) in [
        ("claude", "ANTHROPIC_API_KEY", "OPENAI_API_KEY"),
        ("codex", "OPENAI_API_KEY", "ANTHROPIC_API_KEY"),
    ] {
        world.script(&format!("tools/bin/{agent}"), "exec env -0");
        let inside = seen(world, agent, &[(own, "real"), (other, "real")]);
        assert!(
            inside[own].starts_with("agentsandbox") && !inside.contains_key(other),
            "{inside:?}"
        );
    }
}

fn no_proxy_variable_gets_in(world: &mut World) {
    let proxy = "http://127.0.0.1:3128";
    let inside = seen(world, "env -0", &[("HTTPS_PROXY", proxy), ("http_proxy", proxy)]);
    assert!(!inside.keys().any(|name| name.to_lowercase().ends_with("_proxy")), "{inside:?}");
}
