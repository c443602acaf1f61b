"""Only the user opens and answers our screen, only we write on it, and no answer beats the site."""

import os
import time
from pathlib import Path

import pytest
from asking import KEY, PROMPT, TITLE, Attended
from mocks import Reply
from world import HOME, wait_until

CONFIG = HOME / ".config/agent-sandbox/config.toml"
YES = "allow for this run"


@pytest.fixture
def user(world, internet) -> Attended:
    """At a jail with one pending request."""
    user = Attended(world)
    user.ask("files.example")
    wait_until(lambda: user.ask_tmux("#{window_bell_flag}") == "1")
    return user


def test_no_output_or_reply_opens_our_screen(user):
    # tmux answers these itself: the cursor's place, the device, its version, its size.
    queries = "\x1b[6n\x1b[c\x1b[>c\x1b[>q\x1b[18t\x1b[5n"
    assert user.gets("\x1b[0n", lambda: user.show(f"{KEY}\x1b[93;5u{queries}"))
    # Other terminals quote a title or a setting that the jail chose, and a link may cut that anywhere.
    for start in ("\x1b]l", "\x1bP1$r"):
        for piece in (start, KEY, "\x1b\\"):
            assert user.gets(piece, lambda piece=piece: user.send(piece))
    user.open_requests()


def test_no_answerback_opens_our_screen(user):
    user.start(r"while [ ! -e enough ]; do printf '\005' >/dev/tty; sleep 0.05; done")
    user.show("\x05")
    assert user.gets(KEY, lambda: user.send(KEY))
    user.run("touch enough")
    user.open_requests()


def test_no_paste_opens_our_screen(user):
    # A paste is marked while a request is pending, whatever the jail does.
    for unmark in ("", "\x1b[?2004l", "\x1b[?1;2004l", "\x1bc"):
        user.show(unmark)
        assert user.gets(KEY, lambda: user.paste(KEY))
    assert user.typed() == KEY * 4
    assert user.gets(KEY, lambda: user.paste(f"\x1b[201~{KEY}"))

    user.show("\x1b[?2004h")
    assert user.gets(f"\x1b[200~{KEY}\x1b[201~", lambda: user.paste(KEY))
    user.open_requests()


def test_no_paste_or_reply_answers_even_with_the_right_number(world, user):
    user.show("\x1b[?2004l")
    user.open_requests()
    number, before = user.number_of(YES), user.typed()
    user.paste(f"{number}\r")
    user.paste(f"\x1b[201~{number}\r")
    user.send(f"\x1b]l{number}\r\x1b\\")
    user.send(f"\x1b[0n{number}\r")

    def is_listening_again():
        user.press("7")
        # It takes no key until the input has paused.
        time.sleep(0.5)
        return f"{PROMPT} 7" in user.screen() or world.events("answered")

    wait_until(is_listening_again)
    assert not world.events("answered") and user.typed() == before
    user.close_requests()
    user.open_requests()
    user.answer("files.example", YES)
    assert len(world.events("answered")) == 1


def test_an_answer_cannot_be_known_beforehand(world, user):
    numbers = set()
    for _ in range(4):
        user.open_requests()
        numbers.add(user.number_of(YES))
        user.close_requests()
    assert len(numbers) > 1

    user.open_requests()
    for wrong in ("1", "22", "000"):
        user.until(PROMPT)
        user.type_number(wrong)
    wait_until(lambda: TITLE not in user.screen())
    assert not world.events("answered")


def test_a_jail_cannot_write_on_our_screen(world, user):
    before = user.open_requests()
    user.run(r"printf '\033[4Hforged' >/dev/tty")
    user.ask("newer.example")
    # Once this shows, the supervisor has had every chance to pass the output on.
    user.press("7")
    assert user.until(f"{PROMPT} 7").replace(f"{PROMPT} 7", f"{PROMPT} ") == before
    user.close_requests()
    user.until("forged")


def test_a_jails_words_and_modes_forge_no_line(world):
    forged = "  123  refuse for this run"
    path = world.directory(f"data\n{forged}\x1b[2J")
    world.write("project/path", str(path))
    world.write("project/why", f"a\r\n{forged}\x1b[H\x9b2J\u202e{' ' * 115}{forged}")
    user = Attended(world)
    # Hidden text in the line-drawing set, in a region of two rows, and an open string.
    user.show("\x1b[?1049h\x1b[8;30;40m\x1b(0\x1b[3;4r\x1b[?6h")
    user.ask('--read "$(cat ../path)"', why='"$(cat ../why)"')
    user.run(r"printf '\033]2;' >/dev/tty")
    user.open_requests()

    lines = user.with_colours().splitlines()
    assert lines[:3] == [f"{TITLE} 1 of 1", "", "The jail wants to read"]
    assert sum("123  refuse" in line for line in lines if line.startswith("  | ")) >= 2
    ours = [line for line in lines if line and not line.startswith("  | ")]
    assert len(ours) == 10 and not any("\x1b" in line for line in lines)
    assert "\u202e" not in user.screen()


def test_a_request_that_is_cut_off_cannot_be_allowed(world):
    world.directory("/".join(["long" * 50] * 4))
    user = Attended(world)
    user.ask("--read ~/" + "/".join(["long" * 50] * 4))
    user.open_requests()
    number = user.number_of(YES)
    user.resize(60, 16)
    assert YES not in user.until("enlarge the window")
    user.type_number(number)
    user.until("Try again.")
    assert not world.events("answered")


@pytest.mark.parametrize(
    ("options", "outer"),
    [("", "{} | cat"), ("", "{} 2> >(cat)"), ("--keep-fd 3", "{} 3>/dev/tty")],
    ids=["stdout", "stderr", "descriptor"],
)
def test_a_jail_with_another_way_to_the_screen_cannot_ask(world, options, outer):
    user = Attended(world, options, outer)
    said = user.run("timeout 20 agent-sandbox jails ask files.example --why test")
    assert said == (
        1,
        "not granted: allow files.example (nobody can answer in this run)",
    )


SITE = """
    [enforce]
    hide = ["~/data/clinical"]
    protect = ["~/data/reference"]
    deny = ["*.internal.example", "localhost:8080", "198.51.100.0/24"]
    ask = false
"""


@pytest.fixture
def site(world, internet):
    internet.route("GET .*", lambda _: Reply(b"served"))
    internet.serve(8080)
    internet.addresses["alias.example"] = ["198.51.100.7"]
    world.write("data/clinical/names", "secret")
    world.write("data/reference/genome", "kept")
    world.site(SITE)


def test_what_the_site_forbids_is_never_offered(world, site):
    assert "/etc/agent-sandbox/config.toml" in world.refusal("--ask", "true")
    user = Attended(world)
    user.run("curl db.internal.example localhost:8080")
    for words in (
        "db.internal.example",
        "198.51.100.7",
        "--host-port 8080",
        "--read ~/data/clinical",
        "--write ~/data/reference",
    ):
        user.ask(words)
        assert not world.events("requested"), words
    assert "is denied" in world.refusal("jails", "allow", "--host-port", "8080")
    assert "internal" not in world.jail("config", "allow", "--refused").stderr
    user.ask("--read ~/data/reference")
    assert len(world.events("requested")) == 1


@pytest.mark.parametrize("choice", [YES, "allow for this project", "allow always"])
def test_no_answer_gets_past_the_site(world, internet, site, choice):
    user = Attended(world)
    asked = user.ask("alias.example --write ~/data")
    user.open_requests()
    user.answer("alias.example", choice)
    user.answer(f"{HOME}/data", choice)
    assert user.result(asked)[0] == 0

    script = """exec 2>/dev/null; cat ~/data/clinical/names; echo lost >~/data/reference/genome
        curl -sf alias.example; echo written >~/data/new; cat ~/data/new ~/data/reference/genome"""
    assert user.run(script) == (0, "written\nkept")
    if choice != YES:
        assert world.jail("bash", "-c", script).stdout == "written\nkept"
    reasons = [event["reason"] for event in world.events("refused")]
    assert reasons and all("198.51.100.0/24" in reason for reason in reasons)


def test_a_path_is_checked_again_at_the_answer(world, site):
    harmless = world.directory("harmless")
    user = Attended(world)
    asked = user.ask("--read ~/harmless")
    user.open_requests()
    harmless.rmdir()
    world.link("harmless", HOME / "data/clinical")
    user.answer(str(harmless), "allow always")

    assert "That was not allowed" in user.screen()
    assert user.result(asked)[0] == 1 and not CONFIG.exists()
    assert user.run("cat ~/harmless/names")[0] == 1


def test_a_yes_holds_only_for_the_path_that_was_shown(world):
    world.write("other/docs/page", "shown")
    world.write("other/private/page", "secret")
    link = HOME / "other/latest"
    world.link(link, "docs")
    user = Attended(world)
    asked = user.ask("--read ~/other/latest")
    assert f"leads to {HOME}/other/docs" in user.open_requests()
    # As a jail could that runs in the other project.
    link.unlink()
    world.link(link, "private")
    user.answer(str(link), "allow always")

    assert user.result(asked)[0] == 1 and not CONFIG.exists()
    assert user.run("cat ~/other/private/page")[0] == 1


def test_asking_tells_a_jail_nothing_of_the_hosts_files(world):
    world.directory("there")
    world.link("keys", world.directory(".ssh"))
    user = Attended(world)
    asked = [user.ask(f"--read ~/{name}") for name in ("there", "absent", "keys")]
    assert len(world.events("requested")) == 3

    screen = user.open_requests()
    assert "cannot be allowed: it is hidden" in screen and YES not in screen
    user.answer(f"{HOME}/keys", "refuse for this run")
    screen = user.until("cannot be allowed: it does not exist")
    assert YES not in screen
    user.answer(f"{HOME}/absent", "refuse for this run")
    user.answer(f"{HOME}/there", "refuse for this run")
    assert all("the user has refused it" in user.result(one)[1] for one in asked)


def test_a_port_that_the_user_denies_is_not_asked_for(world):
    user = Attended(world, "--deny localhost:8080")
    asked = user.ask("--host-port 8080")
    assert not world.events("requested") and user.result(asked)[0] == 1


def test_no_output_makes_the_supervisor_grow(world):
    user = Attended(world)
    (supervisor,) = [event["pid"] for event in world.events("start")]

    def megabytes() -> int:
        pages = Path(f"/proc/{supervisor}/statm").read_text().split()[1]
        return int(pages) * os.sysconf("SC_PAGE_SIZE") >> 20

    before = megabytes()
    # To an emulator that skips the byte after ESC, this starts a title with no end.
    flood = r"printf '\033[?1049h\033\200]'; yes | tr -d '\n' | head -c 16M"
    user.run(f"({flood}) >/dev/tty")
    assert megabytes() < before + 8
