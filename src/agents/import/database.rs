//! Makes an agent's first SQLite database from this project's rows of the host's.
//!
//! The jail's database is never opened: a jail may have crafted it, or be using it. So the rows
//! are copied once, while there is no such file.

use std::{io, path::Path};

use rusqlite::{
    Connection, MAIN_DB, OpenFlags, params_from_iter,
    types::{Value, ValueRef},
};

use super::{
    context::Seeding,
    scrub::{Strictness, scrub},
    walk::Walk,
};
use crate::policy::seed::Database;

impl Walk<'_> {
    pub fn database(&mut self, rules: &Database) {
        let (state, to) = (self.seeding.state, self.destination(""));
        if !state.stat(to.as_ref()).is_err_and(|error| error.kind() == io::ErrorKind::NotFound) {
            return;
        }
        let Some(entry) = self.find("").filter(|entry| entry.metadata.is_file()) else { return };
        match extract(&entry.real, rules, self.seeding) {
            Ok(content) => {
                if let Err(error) = state.write(to.as_ref(), &content, 0o600) {
                    self.failed(&to, &error);
                }
            }
            Err(error) => self.skip("", error),
        }
    }
}

/// Builds a new database, so that no free page holds anything of the host's.
fn extract(path: &Path, rules: &Database, seeding: &Seeding) -> rusqlite::Result<Vec<u8>> {
    let flags = OpenFlags::SQLITE_OPEN_READ_ONLY | OpenFlags::SQLITE_OPEN_NOFOLLOW;
    let host = Connection::open_with_flags(path, flags)?;
    let mut copy = Connection::open_in_memory()?;
    // One snapshot for all tables, while the host's agent goes on writing.
    host.execute_batch("PRAGMA temp_store = MEMORY; BEGIN; CREATE TEMP TABLE ours (id)")?;
    copy.execute_batch("PRAGMA foreign_keys = OFF; BEGIN")?;

    let create = |kinds: &str| {
        let query = format!(
            "SELECT sql FROM sqlite_schema WHERE type {kinds} AND name NOT LIKE 'sqlite%' ORDER BY rowid"
        );
        (host.prepare(&query)?.query_map([], |row| row.get::<_, String>(0))?)
            .try_for_each(|statement| copy.execute_batch(&statement?))
    };
    create("= 'table'")?;
    let mut query = host.prepare(&rules.conversations)?;
    for row in query.query_map([], |row| <(Value, Option<String>)>::try_from(row))? {
        if let (id, Some(directory)) = row?
            && seeding.in_project(directory.as_ref())
        {
            host.execute("INSERT INTO ours VALUES (?)", [id])?;
        }
    }
    for selection in &rules.rows {
        copy_rows(&host, &copy, selection)?;
    }
    create("<> 'table'")?;
    let version: i64 = host.pragma_query_value(None, "user_version", |row| row.get(0))?;
    copy.pragma_update(None, "user_version", version)?;
    copy.execute_batch("COMMIT")?;
    Ok(copy.serialize(MAIN_DB)?.to_vec())
}

fn copy_rows(host: &Connection, copy: &Connection, selection: &str) -> rusqlite::Result<()> {
    let table = selection.split_whitespace().next().unwrap_or_default();
    // Tables come and go with the agent's releases.
    if !host.table_exists(None, table)? {
        return Ok(());
    }
    let mut select = host.prepare(&format!("SELECT * FROM {selection}"))?;
    let columns = select.column_count();
    let places = vec!["?"; columns].join(",");
    let mut insert = copy.prepare(&format!("INSERT INTO {table} VALUES ({places})"))?;
    let mut rows = select.query([])?;
    while let Some(row) = rows.next()? {
        let values = (0..columns).map(|column| row.get_ref(column).map(clean));
        insert.execute(params_from_iter(values.collect::<Result<Vec<_>, _>>()?))?;
    }
    Ok(())
}

fn clean(value: ValueRef) -> Value {
    let clean = |bytes: &[u8]| scrub(bytes, Strictness::Prose).unwrap_or_else(|| bytes.to_vec());
    match value {
        ValueRef::Null => Value::Null,
        ValueRef::Integer(number) => Value::Integer(number),
        ValueRef::Real(number) => Value::Real(number),
        ValueRef::Text(text) => Value::Text(String::from_utf8_lossy(&clean(text)).into_owned()),
        ValueRef::Blob(bytes) => Value::Blob(clean(bytes)),
    }
}
