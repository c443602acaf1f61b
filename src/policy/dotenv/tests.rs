use proptest::prelude::*;

use super::{MARKER, PLANTED, masked, masked_whole};

/// With `?` for the marker.
fn shown(name: &str, text: &str) -> Option<String> {
    let clean = masked(name.as_ref(), text.as_bytes())?;
    Some(String::from_utf8(clean).unwrap().replace(MARKER, "?"))
}

#[test]
fn what_is_no_secret_is_left_alone() {
    let text = r#"
# The key: none
# Get your API key: see the wiki
PORT=1
API_KEY=
SECRET= # fill this in
CACHE_PASSWORD=null
DB_PASSWORD=""
TOKEN=${OTHER}
export JWT_EXPIRY=3600 VERIFY_JWT='false' # for now
DATABASE_URL="postgres://me:pw@localhost:5432/db"
AUTH_URL=http://127.0.0.1:3000
REDIS=redis://auth:6379/0
OPTIONS={"verify_jwt": true, "token": ""}
"#;
    assert_eq!(shown(".env", text), None);
    assert_eq!(shown(".env.example", "API_KEY=change-me\nDB_PASSWORD=secret\n"), None);
    assert_eq!(shown(".env.example", "KEY=ghp_0123456789\n").unwrap(), "KEY=?\n");
}

#[test]
fn the_settings_around_a_secret_stay() {
    for (text, expected) in [
        ("A=1\r\nKEY=\"a\r\nb\"\r\nB=2", "A=1\r\nKEY=?\r\nB=2"),
        ("A=1\rKEY=x\rB=2\r", "A=1\rKEY=?\rB=2\r"),
        ("DIR=\"C:\\data\\\"\nKEY=\"x\"\nB=2\n", "DIR=\"C:\\data\\\"\nKEY=?\nB=2\n"),
        ("# year = '24\nKEY='x'\nB=2\n", "# year = '24\nKEY=?\nB=2\n"),
        ("export A=1 DB_TOKEN=x\n", "export A=1 DB_TOKEN=?\n"),
        ("DB='{\n\"password\": \"x\"}'\nB=2\n", "DB=?\nB=2\n"),
        ("PASSWORD=it's(\nB='2'\n", "PASSWORD=?\nB='2'\n"),
        ("ghp_0123456789=1\n", "# ?\n"),
    ] {
        assert_eq!(shown(".env", text).as_deref(), Some(expected));
    }
}

#[test]
fn a_file_that_is_not_utf_8_is_masked_whole() {
    for content in [&b"\xff\xfeA\0=\0"[..], b"A\0=\0x\0", b"NAME=Andr\xe9\n"] {
        assert_eq!(masked(".env".as_ref(), content), Some(masked_whole()));
    }
}

const LINE: &str =
    r#"(export |# ?)?(A|DIR|KEY|year)?( ?[=:] ?)?(["'`\\{}()|$ é=#x1]|-----BEGIN|-----END){0,6}"#;

proptest! {
    #![proptest_config(ProptestConfig::with_cases(4000))]
    #[test]
    fn no_planted_secret_survives_whatever_lines_surround_it(
        before in prop::collection::vec(LINE, 0..4),
        planted in prop::sample::select(&PLANTED[..]),
        after in prop::collection::vec(LINE, 0..4),
        ending in "\n|\r\n|\r",
    ) {
        let text = [before.join("\n"), planted.into(), after.join("\n")].join("\n");
        let clean = shown(".env", &text.replace('\n', &ending));
        prop_assert!(clean.as_ref().is_some_and(|clean| !clean.contains("hunter2")), "{:?}", clean);
    }
}
