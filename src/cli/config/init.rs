//! `config init`.

use std::error::Error;

use super::{
    new_file::write_new,
    prompt::user_agrees,
    registries::{Offer, apply_to_running},
};
use crate::{
    cli::output::outside_only,
    config::{self, registries::kind_rules},
    host::Host,
    text::escaped,
};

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
    let policy = config::load_settings(host)?;
    let offer = Offer::from_settings(host, &policy);
    let is_wanted = yes || (!offer.is_empty() && user_agrees(&offer.question("[y/N]")));
    let line = format!("{}packages = {:?}", if is_wanted { "" } else { "# " }, kind_rules());
    write_new(&file, &TEMPLATE.replace("{packages}", &line))?;
    if is_wanted { apply_to_running(host, &policy) } else { Ok(()) }
}
