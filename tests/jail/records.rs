//! What the launcher says of a run: the plan beforehand, and the record from the start.

use serde_json::Value;

use crate::common::{Run, World};
use crate::site::{STATE, Site, assert_mentions, ready};

crate::cases![
    a_dry_run_prints_the_plan_and_changes_nothing,
    the_record_exists_from_the_start_and_notes_the_end,
    each_run_has_a_record_even_if_killed,
    secrets_reach_neither_the_plan_nor_the_record,
    control_characters_in_names_are_never_printed,
];

/// Each record, as its lines.
fn records(world: &World) -> Vec<Vec<Value>> {
    let lines = |name: &String| {
        let text = world.read(&format!("{STATE}/records/{name}"));
        text.lines().map(|line| serde_json::from_str(line).unwrap()).collect()
    };
    world.tree(&format!("{STATE}/records")).iter().map(lines).collect()
}

fn a_dry_run_prints_the_plan_and_changes_nothing(world: &mut World) {
    world.mkdir("data/closed");
    let before = world.tree("");
    let options = "--dry-run --read /mnt/data --hide /mnt/data/closed --allow lab.test";
    let plan = world.inside(options, "touch ran").run().success();
    assert_mentions(&plan, &["/mnt/project", "/mnt/data", "/mnt/data/closed", "/usr", "lab.test"]);
    assert_eq!(world.tree(""), before);
}

fn the_record_exists_from_the_start_and_notes_the_end(world: &mut World) {
    let jail = ready(&mut world.inside("", "probe hold; exit 42"));
    let [running] = &records(world)[..] else { panic!("not one record") };
    assert_eq!(running[0]["version"], 1);
    assert_mentions(&running[0].to_string(), &["/mnt/project", "probe hold"]);
    assert_eq!(jail.finish().status.code(), Some(42));
    let ended = &records(world)[0];
    assert!(ended.starts_with(running) && ended.len() > running.len(), "{ended:?}");
    let end = ended.last().unwrap().as_object().unwrap();
    assert!(end.values().any(|value| value == 42), "{end:?}");
}

fn each_run_has_a_record_even_if_killed(world: &mut World) {
    world.output("", "true");
    let jail = ready(&mut world.launch("probe hold"));
    jail.signal(libc::SIGKILL);
    jail.wait();
    assert_eq!(Vec::from_iter(records(world).iter().map(|lines| &lines[0]["version"])), [1, 1]);
}

fn secrets_reach_neither_the_plan_nor_the_record(world: &mut World) {
    let run = |option: &str| {
        let arguments = format!(
            "{option} -e PASSED_TOKEN -e SET_TOKEN=hunter2 true postgres://me:hunter2@db.test"
        );
        let secrets = [("PASSED_TOKEN", "hunter2"), ("DROPPED_TOKEN", "hunter2")];
        world.launch(&arguments).envs(secrets).run().success()
    };
    let plan = run("--dry-run");
    assert!(plan.contains("PASSED_TOKEN") && !plan.contains("hunter2"), "{plan}");
    run("");
    let record = format!("{:?}", records(world));
    assert!(record.contains("db.test") && !record.contains("hunter2"), "{record}");
}

fn control_characters_in_names_are_never_printed(world: &mut World) {
    let name = world.mkdir("project/odd\x1b[2Jname");
    let plan = world.jail(&["--dry-run", "--protect", &name, "true"]).run().success();
    let error = world.jail(&["--read", &format!("{name}/absent"), "true"]).run().refusal(125);
    for text in [plan, error] {
        assert!(text.contains("odd") && !text.contains('\x1b'), "{text:?}");
    }
}
