//! Editing JSON by pointer.

use serde_json::{Value, json};

/// Sets or removes the field that a JSON pointer names.
pub fn set_at(document: &mut Value, pointer: &str, value: Option<Value>) {
    let Some((parents, name)) = pointer.rsplit_once('/') else { return };
    let Some(value) = value else {
        document
            .pointer_mut(parents)
            .and_then(Value::as_object_mut)
            .map(|table| table.shift_remove(name));
        return;
    };
    let mut at = document;
    for key in pointer.split('/').skip(1) {
        if !at.is_object() {
            *at = json!({});
        }
        at = &mut at[key];
    }
    *at = value;
}
