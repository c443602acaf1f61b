//! Copies a TOML file value by value, as one value may span many lines.

use toml_edit::{ArrayOfTables, DocumentMut, Item, Table, Value};

/// What a copy leaves out.
pub struct Filter {
    pub drops_key: fn(&str) -> bool,
    /// What is kept of a string, if anything.
    pub keep_text: fn(&str) -> Option<String>,
}

impl Filter {
    /// `None` if the text is not TOML. The order is kept, and comments are not.
    pub fn public_part(&self, text: &str) -> Option<String> {
        let document: DocumentMut = text.parse().ok()?;
        Some(DocumentMut::from(self.table(&document)).to_string())
    }

    fn table(&self, table: &Table) -> Table {
        let entries = table.iter().filter(|(key, _)| !(self.drops_key)(key));
        let mut kept = Table::new();
        kept.set_dotted(table.is_dotted());
        kept.set_implicit(table.is_implicit());
        for (key, item) in entries {
            kept[key] = match item {
                Item::Table(inner) => Item::Table(self.table(inner)),
                Item::ArrayOfTables(list) => {
                    ArrayOfTables::from_iter(list.iter().map(|inner| self.table(inner))).into()
                }
                _ => item.as_value().and_then(|it| self.value(it)).map_or(Item::None, Item::Value),
            };
        }
        kept
    }

    fn value(&self, value: &Value) -> Option<Value> {
        Some(match value {
            Value::String(text) => (self.keep_text)(text.value())?.into(),
            Value::Array(items) => items.iter().filter_map(|item| self.value(item)).collect(),
            Value::InlineTable(table) => {
                let entries = table.iter().filter(|(key, _)| !(self.drops_key)(key));
                entries.filter_map(|(key, inner)| Some((key, self.value(inner)?))).collect()
            }
            scalar => {
                let mut scalar = scalar.clone();
                scalar.decor_mut().clear();
                scalar
            }
        })
    }
}
