use clap::Args;
use pewter_engine::store::{self, Removal};

use super::failure::Result;
use super::options::ModelArgument;
use super::terminal;

#[derive(Args)]
pub struct Rm {
    #[command(flatten)]
    model: ModelArgument,
}

impl Rm {
    pub fn run(self) -> Result {
        let name = self.model.named()?;
        let Removal { freed, left, .. } = store::remove(&name)?;
        left.iter().for_each(|left| terminal::note(left));
        let what = if left.is_some() { "Pewter's part of " } else { "" };
        terminal::print_line(format!("Removed {what}{} and freed {}", name.display(), terminal::size(freed)))
    }
}
