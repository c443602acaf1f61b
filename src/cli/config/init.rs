//! `config init`.

use std::error::Error;

use super::{new_file::write_new, prompt::user_agrees, registries};
use crate::{cli::output::outside_only, config, host::Host, text::escaped};

const TEMPLATE: &str = include_str!("../../../data/config.template");

pub fn init(host: &Host, yes: bool) -> Result<(), Box<dyn Error>> {
    outside_only("config init")?;
    let file = config::user_file(host);
    if file.symlink_metadata().is_ok() {
        return Err(format!(
            "{} exists already; edit it, or add to it with `agent-sandbox config allow`",
            escaped(&file)
        )
        .into());
    }
    let found: Vec<_> = registries::ask(host).iter().map(ToString::to_string).collect();
    let question = format!(
        "your package managers use {}\nlet agents and package managers reach them? [y/N]",
        found.join(", ")
    );
    let is_wanted = !found.is_empty() && (yes || user_agrees(&question));
    let line = format!("{}packages = {found:?}", if is_wanted { "" } else { "# " });
    write_new(&file, &TEMPLATE.replace("{packages}", &line))
}
