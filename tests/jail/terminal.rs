//! On a terminal, under a real shell, a jailed command behaves as any other.

use std::os::unix::fs::MetadataExt;

use crate::common::{Need, Terminal, World, wait_until};
use crate::site::assert_mentions;

crate::cases![
    a_start_prints_one_short_summary_unless_quiet,
    the_command_has_a_terminal_of_its_own,
    typed_input_is_echoed_once_and_ends_at_ctrl_d,
    ctrl_c_arrives_once,
    ctrl_c_ends_the_command_and_the_shells_loop,
    a_raw_program_gets_control_keys_as_bytes,
    ctrl_z_stops_the_command_and_fg_resumes_it,
    a_program_can_stop_itself_and_be_resumed,
    a_background_job_runs_and_can_be_brought_forward,
    the_size_is_inherited_and_follows_a_resize,
    dev_tty_works_when_the_streams_are_redirected,
    a_pipe_into_the_command_leaves_the_terminal_for_output,
    a_pipe_out_of_the_command_carries_exact_bytes,
    a_pager_after_the_command_gets_the_keyboard,
    all_output_arrives_before_the_prompt,
    the_terminal_is_restored,
    typing_ahead_is_kept_for_the_command,
    a_shell_inside_has_job_control,
    closing_the_terminal_hangs_up_the_command,
    tmux_works_inside: [Need::Program("tmux")],
];

/// A terminal on which `agent-sandbox -q COMMAND` has said `ready`.
#[track_caller]
fn started(world: &World, command: &str) -> Terminal {
    let mut terminal = Terminal::open(world);
    terminal.enter(&format!("agent-sandbox -q {command}"));
    terminal.expect("ready");
    terminal
}

fn a_start_prints_one_short_summary_unless_quiet(world: &mut World) {
    let mut terminal = Terminal::open(world);
    let summary = terminal.run("NO_COLOR=1 agent-sandbox true");
    assert!(summary.starts_with("agent-sandbox:") && !summary.contains('\x1b'), "{summary}");
    assert!(summary.lines().count() <= 6, "{summary}");
    assert_eq!(terminal.run("agent-sandbox -q true"), "");
}

fn the_command_has_a_terminal_of_its_own(world: &mut World) {
    world.script(
        "project/look",
        "test -t 0 -a -t 1 -a -t 2 && stat -L -c %d $(tty) /proc/$$/fd/[012] | uniq",
    );
    let mut terminal = Terminal::open(world);
    let host = std::fs::metadata("/dev/pts").unwrap().dev();
    assert_eq!(terminal.run("./look").parse(), Ok(host));
    assert_ne!(terminal.run("agent-sandbox -q ./look").parse::<u64>().unwrap(), host);
}

fn typed_input_is_echoed_once_and_ends_at_ctrl_d(world: &mut World) {
    world.script("project/shout", "echo ready; tr a-z A-Z");
    let mut terminal = started(world, "./shout");
    terminal.press("hello\r\x04");
    assert_eq!(terminal.prompt(), "\r\nhello\r\nHELLO\r\n");
}

fn ctrl_c_arrives_once(world: &mut World) {
    let mut terminal = started(world, "probe count-signals 2");
    for _ in 0..3 {
        terminal.press("\x03");
        terminal.expect("signal");
    }
    terminal.press("\x04");
    assert_mentions(&terminal.prompt(), &["total=3"]);
}

fn ctrl_c_ends_the_command_and_the_shells_loop(world: &mut World) {
    let mut terminal = Terminal::open(world);
    terminal.enter("for round in 1 2; do agent-sandbox -q probe hold; done");
    terminal.expect("ready");
    terminal.press("\x03");
    terminal.prompt();
    assert_eq!(terminal.run("echo $? $round"), "130 1");
}

fn a_raw_program_gets_control_keys_as_bytes(world: &mut World) {
    world.script("project/keys", "stty raw -echo; echo ready; head -c 6 | od -An -tx1");
    let mut terminal = started(world, "./keys");
    terminal.press("\x03\x1a\x1c\x04\x13\r");
    assert_mentions(&terminal.prompt(), &["03 1a 1c 04 13 0d"]);
}

fn ctrl_z_stops_the_command_and_fg_resumes_it(world: &mut World) {
    world.script("project/wait", "echo ready; while read word; do echo got $word; done; exit 7");
    let mut terminal = started(world, "./wait");
    for _ in 0..2 {
        terminal.press("\x1a");
        assert_mentions(&terminal.prompt(), &["Stopped"]);
        assert_eq!(terminal.run("echo $?"), "148");
        terminal.enter("fg");
        terminal.expect_foreground_job();
        // The shell sends SIGCONT after it hands over the terminal, which would undo an early Ctrl-Z.
        terminal.press("on\r");
        terminal.expect("got on");
    }
    terminal.press("\x04");
    terminal.prompt();
    assert_eq!(terminal.run("echo $?"), "7");
}

/// Editors and agents read Ctrl-Z as a key, and then signal themselves.
fn a_program_can_stop_itself_and_be_resumed(world: &mut World) {
    let editor = "kill -TSTP 0; stty raw -echo; echo resumed; head -c 1 | od -An -tx1";
    world.script("project/editor", editor);
    let mut terminal = Terminal::open(world);
    assert_mentions(&terminal.run("agent-sandbox -q ./editor"), &["Stopped"]);
    terminal.enter("fg");
    terminal.expect("resumed");
    terminal.press("\x03");
    assert_mentions(&terminal.prompt(), &[" 03"]);
}

fn a_background_job_runs_and_can_be_brought_forward(world: &mut World) {
    let job =
        "echo ready; until [ -e go ]; do sleep 0.01; done; echo asking; read word; echo got $word";
    world.script("project/job", job);
    let mut terminal = started(world, "./job &");
    terminal.enter("echo shell$((1 + 1))");
    terminal.expect("shell2");
    terminal.enter("fg");
    terminal.expect_foreground_job();
    world.write("project/go", "");
    terminal.expect("asking");
    terminal.press("on\r");
    terminal.expect("got on");
}

fn the_size_is_inherited_and_follows_a_resize(world: &mut World) {
    let script =
        "trap 'stty size; exit' WINCH; echo ready; stty size; while :; do sleep 0.01; done";
    world.script("project/watch", script);
    let mut terminal = started(world, "./watch");
    terminal.expect("24 80");
    terminal.resize(50, 132);
    terminal.expect("50 132");
}

fn dev_tty_works_when_the_streams_are_redirected(world: &mut World) {
    world.script("project/ask", "echo ready > /dev/tty; read word < /dev/tty; echo got $word");
    let mut terminal = started(world, "./ask < /dev/null > answer 2>&1");
    terminal.press("yes\r");
    terminal.prompt();
    assert_eq!(world.read("project/answer"), "got yes\n");
}

fn a_pipe_into_the_command_leaves_the_terminal_for_output(world: &mut World) {
    let line = "echo piped | agent-sandbox -q sh -c 'test ! -t 0 -a -t 1 && tr a-z A-Z'";
    assert_eq!(Terminal::open(world).run(line), "PIPED");
}

fn a_pipe_out_of_the_command_carries_exact_bytes(world: &mut World) {
    world.script("project/emit", r"printf 'a\n\377\0'; echo aside >&2");
    assert_eq!(Terminal::open(world).run("agent-sandbox -q ./emit | cat > out"), "aside");
    assert_eq!(std::fs::read(world.path("project/out")).unwrap(), b"a\n\xff\0");
}

fn a_pager_after_the_command_gets_the_keyboard(world: &mut World) {
    world.script("project/source", "echo ready; until [ -e done ]; do sleep 0.01; done");
    world.script("project/pager", "head -n 1; read key < /dev/tty; echo got $key; touch done");
    let mut terminal = started(world, "./source | ./pager");
    terminal.press("q\r");
    assert_mentions(&terminal.prompt(), &["got q\r\n"]);
}

fn all_output_arrives_before_the_prompt(world: &mut World) {
    let shown = Terminal::open(world).run("agent-sandbox -q seq 20000");
    assert!(
        shown.lines().eq((1..=20000).map(|number| number.to_string())),
        "{} bytes",
        shown.len()
    );
}

/// The check runs in the same job, because bash itself mends the terminal after some endings.
fn the_terminal_is_restored(world: &mut World) {
    let script = "before=$(stty -g); agent-sandbox -q \"$@\" 2>/dev/null
        [ $before = $(stty -g) ] && echo restored";
    world.script("project/compare", script);
    let mut terminal = Terminal::open(world);
    for command in ["true", "stty raw -echo", "sh -c 'stty raw; kill -9 $$'", "missing"] {
        assert_mentions(&terminal.run(&format!("./compare {command}")), &["restored"]);
    }
}

fn typing_ahead_is_kept_for_the_command(world: &mut World) {
    let mut terminal = Terminal::open(world);
    terminal.press("agent-sandbox -q sh -c 'read word; echo got $word'\rearly\r");
    terminal.expect("got early");
}

fn a_shell_inside_has_job_control(world: &mut World) {
    world.script("tools/bin/inner", "PS1='<inner>' exec bash --norc --noediting -i");
    let mut terminal = Terminal::open(world);
    terminal.enter("SHELL=$(command -v inner) agent-sandbox -q shell");
    terminal.expect("<inner>");
    terminal.enter("probe hold");
    terminal.expect("ready");
    terminal.press("\x1a");
    assert_mentions(&terminal.expect("<inner>"), &["Stopped"]);
    terminal.enter("echo jailed=$SANDBOX_ACTIVE");
    terminal.expect("jailed=1");
}

fn closing_the_terminal_hangs_up_the_command(world: &mut World) {
    let script = "trap 'touch saved; exit' HUP; echo ready; while :; do sleep 0.01; done";
    world.script("project/work", script);
    drop(started(world, "./work"));
    wait_until("the command has saved its work", || world.exists("project/saved"));
}

fn tmux_works_inside(world: &mut World) {
    world.script("project/pane", "echo ready; read word; echo $word $SANDBOX_ACTIVE > typed");
    let mut terminal = started(world, "env SHELL=/bin/sh tmux -f /dev/null new-session ./pane");
    terminal.press("hello\r");
    terminal.prompt();
    assert_eq!(world.read("project/typed"), "hello 1\n");
}
