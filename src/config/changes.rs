//! The `[changes]` table.

use super::{document::Document, error::ConfigError, lenient::Scalar, schema::ChangesTable};
use crate::{
    policy::{changes::Changes, limits::parse_size, source::Sourced},
    text::escaped,
};

/// `max_file` and `max_store`, where the table sets them.
pub(super) fn sizes_of(
    document: &Document,
    table: &ChangesTable,
) -> Result<[Option<Sourced<u64>>; 2], ConfigError> {
    let size = |key, written, least, example| {
        let Some((word, source)) = document.value::<Scalar>(written) else { return Ok(None) };
        match parse_size(&word.0).filter(|&size| size >= least) {
            Some(value) => Ok(Some(Sourced { value, source })),
            None => Err(ConfigError::at(
                &source,
                format!("`{}` is not a value for {key}; write {example}", escaped(&word.0)),
            )),
        }
    };
    Ok([
        size("max_file", &table.max_file, 1 << 10, "a size of at least 1K, such as 20M")?,
        size("max_store", &table.max_store, 64 << 10, "a size of at least 64K, such as 2G")?,
    ])
}

pub(super) fn add(
    changes: &mut Changes,
    document: &Document,
    table: &ChangesTable,
) -> Result<(), ConfigError> {
    document.set(&mut changes.checkpoint, &table.checkpoint);
    let settings = [&mut changes.max_file, &mut changes.max_store];
    for (setting, size) in settings.into_iter().zip(sizes_of(document, table)?) {
        if let Some(size) = size {
            *setting = size;
        }
    }
    Ok(())
}
