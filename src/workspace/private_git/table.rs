//! Settings by key, and editing a settings file while keeping the rest of its text.

use std::collections::BTreeMap;

use crate::host::git::config::{self, Item, Setting};

/// Each key's values, in their order. In a table of changes, no value means that the key goes.
pub type Table = BTreeMap<String, Vec<String>>;

pub fn table_of<'a>(settings: impl IntoIterator<Item = &'a Setting>) -> Table {
    let mut table = Table::new();
    for Setting { key, value } in settings {
        table.entry(key.clone()).or_default().push(value.clone());
    }
    table
}

pub fn values<'a>(table: &'a Table, key: &str) -> &'a [String] {
    table.get(key).map_or(&[], Vec::as_slice)
}

/// The changes that make `new` of `old`.
pub fn changes(old: &Table, new: &Table) -> Table {
    let differing = old.keys().chain(new.keys()).filter(|key| old.get(*key) != new.get(*key));
    differing.map(|key| (key.clone(), values(new, key).to_vec())).collect()
}

pub fn apply(table: &mut Table, changes: &Table) {
    table.extend(changes.clone());
    table.retain(|_, values| !values.is_empty());
}

/// The text with these changes. `None` unless it then reads back as exactly the changed settings.
pub fn edit(text: &str, changes: &Table) -> Option<String> {
    let mut expected = table_of(&config::parse(text)?);
    let mut editor = Editor::default();
    for (key, values) in changes.iter().filter(|(key, _)| !expected.contains_key(*key)) {
        let section = editor.additions.entry(key.rsplit_once('.')?.0.into()).or_default();
        section.extend(values.iter().map(|value| Setting::new(key, value)));
    }
    let (mut replacements, mut done) = (changes.clone(), 0);
    for (span, item) in config::items(text)? {
        let gap = &text[done..span.start];
        done = span.end;
        match item {
            Item::Header(section) => editor.open(section, gap, &text[span]),
            Item::Setting(Setting { key, .. }) => match replacements.get_mut(&key) {
                // All values go where the first one stood.
                Some(values) => editor.replace(&key, gap, &std::mem::take(values)),
                None => editor.text.extend([gap, &text[span]]),
            },
        }
    }
    let edited = editor.finish(&text[done..]);
    apply(&mut expected, changes);
    (table_of(&config::parse(&edited)?) == expected).then_some(edited)
}

#[derive(Default)]
struct Editor {
    text: String,
    /// The new keys of each section.
    additions: BTreeMap<String, Vec<Setting>>,
    section: String,
    /// Where the open section's header starts and ends in `text`.
    header: (usize, usize),
    has_replaced: bool,
}

impl Editor {
    fn open(&mut self, section: String, gap: &str, header: &str) {
        self.close(gap);
        self.header = (self.text.len(), self.text.len() + header.len());
        self.text += header;
        self.section = section;
    }

    fn replace(&mut self, key: &str, gap: &str, values: &[String]) {
        self.text += gap.trim_end_matches([' ', '\t']);
        values.iter().for_each(|value| self.push_line(key, value));
        self.has_replaced = true;
    }

    /// Ends the open section. `gap` is the white space and the comments that follow its last item.
    fn close(&mut self, gap: &str) {
        for Setting { key, value } in self.additions.remove(&self.section).unwrap_or_default() {
            self.push_line(&key, &value);
        }
        let is_emptied = self.has_replaced && self.text[self.header.1..].trim().is_empty();
        if is_emptied {
            self.text.truncate(self.header.0);
        }
        self.has_replaced = false;
        self.text += gap;
    }

    fn push_line(&mut self, key: &str, value: &str) {
        self.end_line();
        self.text += &config::line(key.rsplit('.').next().unwrap_or(key), value);
    }

    fn end_line(&mut self) {
        if !self.text.is_empty() && !self.text.ends_with('\n') {
            self.text.push('\n');
        }
    }

    fn finish(mut self, rest: &str) -> String {
        self.close(rest);
        self.end_line();
        self.text + &config::write(self.additions.values().flatten())
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    #[test]
    fn all_else_stays_as_it_was_written() {
        let text = "# mine\r\n[Core]\r\n  Bare ; no\n";
        assert_eq!(edit(text, &Table::new()), None, "git refuses this too");
        let text = "# mine\r\n[Core]\r\n  Bare=no ; why\n[a \"old\"]\n\tk = 1\n; end\n[b]\n\tk = 1\n\tj\n\tk = 2";
        let changes = [("core.new", "x"), ("a.old.k", ""), ("b.k", "3 #4"), ("a.new.k", "1")];
        let changes = changes.map(|(key, values)| {
            (key.to_owned(), values.split_whitespace().map(String::from).collect())
        });
        assert_eq!(
            edit(text, &changes.into()).unwrap(),
            "# mine\r\n[Core]\r\n  Bare=no ; why\n\tnew = x\n; end\n[b]\n\tk = 3\n\tk = \"#4\"\n\tj\n[a \"new\"]\n\tk = 1\n"
        );
    }

    proptest! {
        #[test]
        fn any_change_can_be_made(
            text in r#"\[a\](\[b\]|\[a "S"\]|\n|\r\n| |#c\n|k=1\n|j = "2" ;d\n|k\n){0,10}(k=3|#e)?"#,
            changes in prop::collection::btree_map(
                r#"(a|b|a\.S|c\.[a\]"\\]{1,3})\.[kjn]"#,
                prop::collection::vec(r#"[a\[\]="\\#; \n]{0,6}"#, 0..3),
                0..4,
            ),
        ) {
            prop_assert!(edit(&text, &changes).is_some());
        }
    }
}
