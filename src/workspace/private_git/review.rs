//! What is said, and asked, about the changes that hold in jails only.

use crate::text::say;

/// Puts a question to the user. False if there is nobody to ask.
pub type Ask<'a> = &'a mut dyn FnMut(&str) -> bool;

/// A longer list is cut short, and so cannot be accepted as a whole.
const MAX_LINES: usize = 400;
const MAX_BYTES: usize = 32 << 10;
/// How many entries of a list are printed.
const MAX_LISTED: usize = 50;

/// Asks whether the changes that `shown` describes in full may apply outside too.
pub(super) fn is_accepted(ask: Ask, subject: &str, shown: &str) -> bool {
    let fits = shown.len() <= MAX_BYTES && shown.lines().count() <= MAX_LINES;
    fits && ask(&format!(
        "{subject}:\n{}\nuse them outside too, where they can run anything? Otherwise they hold in this project's jails only. [y/N]",
        shown.trim_end()
    ))
}

/// Says `heading` and the lines below it, if there are any.
pub(super) fn say_list(heading: &str, lines: &[String]) {
    if lines.is_empty() {
        return;
    }
    let listed = lines.iter().take(MAX_LISTED).map(|line| match line.char_indices().nth(2000) {
        Some((end, _)) => format!("# too long to show: {}", &line[..end]),
        None => line.clone(),
    });
    let more = lines.len().saturating_sub(MAX_LISTED);
    let more = (more > 0).then(|| format!("and {more} more"));
    say(format_args!("{heading}\n{}", Vec::from_iter(listed.chain(more)).join("\n")));
}
