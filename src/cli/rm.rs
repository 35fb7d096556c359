use clap::Args;
use pewter_engine::store;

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
        let freed = store::remove(&name)?;
        terminal::print_line(format!("Removed {} and freed {}", name.display(), terminal::size(freed)))
    }
}
