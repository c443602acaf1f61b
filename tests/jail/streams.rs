//! Arguments, pipes and descriptors come through as if there were no jail.

use std::ffi::OsStr;
use std::os::unix::ffi::OsStrExt;

use crate::common::{Run, World};
use crate::site::{Site, ready};

crate::cases![
    arguments_and_variables_are_bytes,
    options_end_at_the_command,
    the_command_keeps_the_name_it_was_called_by,
    a_script_without_an_interpreter_line_runs,
    a_run_with_no_terminal_adds_no_output,
    binary_data_passes_both_ways,
    pipes_carry_a_dialogue,
    unread_input_is_left_for_the_next_command,
    a_closed_reader_ends_the_command,
    closing_stdout_is_seen_before_the_command_ends,
    standard_streams_can_be_reopened_by_name,
    redirected_files_outside_the_view_work,
    only_standard_and_kept_descriptors_get_in,
    a_kept_descriptor_works,
    a_descriptor_past_the_limit_on_open_files_stays_out,
    closed_standard_streams_lead_to_nothing_of_the_launchers,
];

fn arguments_and_variables_are_bytes(world: &mut World) {
    let words: [&[u8]; 6] = [b"", b"a b", b"\xff\xfe", b"line\nbreak", b"$HOME*'\"", b"--help"];
    let outcome = world.jail(&["printf", "%s\\0"]).args(words.map(OsStr::from_bytes)).run();
    assert_eq!(outcome.bytes, [words.join(&0), vec![0]].concat(), "{outcome:?}");
    let outcome = world.jail(&["printenv", "RAW"]).env("RAW", OsStr::from_bytes(b"\xff")).run();
    assert_eq!(outcome.bytes, b"\xff\n", "{outcome:?}");
}

fn options_end_at_the_command(world: &mut World) {
    for name in ["say", "doctor"] {
        world.script(&format!("tools/bin/{name}"), "echo \"$@\"");
    }
    for start in ["say", "-q say", "-- say", "run say", "run -q -- say", "-- doctor", "run doctor"]
    {
        let said = world.launch(&format!("{start} --dry-run -- -v")).run().success();
        assert_eq!(said, "--dry-run -- -v", "{start}");
    }
}

fn the_command_keeps_the_name_it_was_called_by(world: &mut World) {
    world.link("tools/bin/alias", "/bin/sh");
    assert_eq!(world.launch("alias -c 'echo $0'").run().success(), "alias");
}

fn a_script_without_an_interpreter_line_runs(world: &mut World) {
    let script = "echo 'echo ran' > plain; chmod +x plain; $JAIL ./plain";
    assert_eq!(world.outside(script).run().success(), "ran");
}

fn a_run_with_no_terminal_adds_no_output(world: &mut World) {
    let outcome = world.inside("", "printf out; printf err >&2").run();
    assert_eq!((&*outcome.stdout, &*outcome.stderr), ("out", "err"));
}

fn binary_data_passes_both_ways(world: &mut World) {
    let data: Vec<u8> = (0..=255).cycle().take(1 << 20).collect();
    let mut jail = world.launch("cat").start();
    jail.send(&data);
    assert!(jail.finish().bytes == data);
}

fn pipes_carry_a_dialogue(world: &mut World) {
    let mut jail = world.inside("", "while read word; do echo got $word; done").start();
    for word in ["one", "two"] {
        jail.send(format!("{word}\n"));
        jail.expect(&format!("got {word}\n"));
    }
    jail.finish().success();
}

fn unread_input_is_left_for_the_next_command(world: &mut World) {
    let script = "printf 'one\\ntwo\\n' | { $JAIL sh -c 'read line'; cat; }";
    assert_eq!(world.outside(script).run().success(), "two");
}

fn a_closed_reader_ends_the_command(world: &mut World) {
    let outcome = world.outside("{ $JAIL yes; echo $? >&2; } | head -n 1").run();
    assert_eq!((&*outcome.stdout, &*outcome.stderr), ("y\n", "141\n"));
}

fn closing_stdout_is_seen_before_the_command_ends(world: &mut World) {
    let jail = ready(&mut world.inside("", "echo ready; exec >&-; read go || :"));
    jail.expect_end_of_stdout();
    jail.finish().success();
}

fn standard_streams_can_be_reopened_by_name(world: &mut World) {
    // The shell makes these pipes, so that they are the caller's own.
    let script =
        "echo one | $JAIL sh -c 'cat /dev/stdin >/dev/stdout; echo two >/dev/stderr' 2>&1 | cat";
    assert_eq!(world.outside(script).run().success(), "one\ntwo");
}

fn redirected_files_outside_the_view_work(world: &mut World) {
    world.write("logs/in", "one\n");
    world.write("logs/out", "");
    world.output("< /mnt/logs/in >> /mnt/logs/out", "cat /dev/stdin > /dev/stdout; echo two");
    assert_eq!(world.read("logs/out"), "one\ntwo\n");
}

fn only_standard_and_kept_descriptors_get_in(world: &mut World) {
    let open = "3</dev/null 4</dev/null 9</dev/null";
    world.probes(open, &[("descriptors", "0 1 2 ok")]);
    world.probes(&format!("{open} --keep-fd 3 --keep-fd 9"), &[("descriptors", "0 1 2 3 9 ok")]);
    let high = "exec bash -c 'exec 200</dev/null; $JAIL probe descriptors'";
    assert_eq!(world.outside(high).run().success(), "0 1 2 ok");
}

fn a_kept_descriptor_works(world: &mut World) {
    world.write("logs/in", "text\n");
    world.output("--keep-fd 3 --keep-fd 4 3</mnt/logs/in 4>/mnt/logs/out", "cat <&3 >&4");
    assert_eq!(world.read("logs/out"), "text\n");
}

fn closed_standard_streams_lead_to_nothing_of_the_launchers(world: &mut World) {
    let target = world.output("<&- 2>&-", "readlink /proc/$$/fd/0 /proc/$$/fd/2 || :; echo ran");
    assert_eq!(target.replace("/dev/null\n", ""), "ran");
}

fn a_descriptor_past_the_limit_on_open_files_stays_out(world: &mut World) {
    let script =
        "bash -c 'exec 1020</dev/null; ulimit -n 1000; exec \"$@\"' - $JAIL ls /proc/self/fd";
    assert_eq!(world.outside(script).run().success(), "0\n1\n2\n3");
}
